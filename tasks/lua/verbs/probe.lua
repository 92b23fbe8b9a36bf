-- Sends health probes to the nodes that are due one, and fails the probes that got no answer in time.
-- args: interval, timeout, failures, successes
-- result: whether more may be due

local context = require 'context'
local dispatch = require 'dispatch'
local membership = require 'nodes.membership'
local messages = require 'messages'
local records = require 'records'
local sweep = require 'sweep'

local function send_probe(ctx, node, args)
  node.probe = {
    id = context.new_id(ctx), sent = ctx.now,
    interval = args.interval, failures = args.failures, successes = args.successes,
  }
  node.probe_interval, ctx.changed_nodes[node.id] = args.interval, true
  ctx.call('ZADD', ctx.prefix .. 'probes', ctx.now + args.timeout, node.id)
  messages.send_to_node(ctx, node.id, 'probe', {probe = node.probe.id})
end

return dispatch.after(function(ctx, args)
  local resumed = tonumber(ctx.call('HGET', ctx.prefix .. 'pulse', 'resumed') or 0)
  local due = sweep.overdue(ctx, 'probes', sweep.SIZE)
  for _, id in ipairs(due) do
    local node = records.node(ctx, id)
    if not node then
      ctx.call('ZREM', ctx.prefix .. 'probes', id)
    elseif node.lost or not node.up then
      -- It gets no jobs as it is, and its worker is watching the engine.
      node.probe, ctx.changed_nodes[id] = nil, true
      ctx.call('ZADD', ctx.prefix .. 'probes', ctx.now + args.interval, id)
    elseif node.probe and node.probe.sent >= resumed then
      membership.settle_probe(ctx, node, 'a probe got no answer in time')
    else
      send_probe(ctx, node, args)
    end
  end
  return #due == sweep.SIZE
end)

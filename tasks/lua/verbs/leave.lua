-- A node leaves on purpose. Any jobs that it still holds go back to their queues, blameless.
-- args: node
-- result: whether it is gone; if not, call again

local dispatch = require 'dispatch'
local interrupting = require 'attempts.interrupting'
local load = require 'nodes.load'
local membership = require 'nodes.membership'
local messages = require 'messages'
local missing = require 'nodes.missing'
local pools = require 'nodes.pools'
local records = require 'records'
local sweep = require 'sweep'

return dispatch.after(function(ctx, args)
  missing.remove(ctx, args.node)
  local node = records.node(ctx, args.node)
  if not node then return true end
  node.draining = true
  pools.node_changed(ctx, node)
  interrupting.vacate(ctx, node, {outcome = 'drained', detail = 'the node left'}, sweep.SIZE)
  if load.running(ctx, node) > 0 then return false end
  messages.fleet_event(ctx, 'left', node.spec.name, 'it left')
  membership.forget(ctx, node)
  return true
end)

-- What a node's check found, and the attempts whose faults led to it. lib/attempts/blame.lua has the rules.
-- args: node, id (so that a repeat changes nothing), verdict, detail?, faults ({job, attempt} each)
-- result: null

local blame = require 'attempts.blame'
local breaker = require 'nodes.breaker'
local dispatch = require 'dispatch'
local pools = require 'nodes.pools'
local records = require 'records'

return dispatch.after(function(ctx, args)
  local node, verdict = records.node(ctx, args.node), args.verdict
  if not node or node.last_check == args.id then return nil end
  node.last_check = args.id
  if verdict == 'works' and node.failing then
    node.failing = nil
    if node.open_until then node.open_until = math.min(node.open_until, ctx.now) end
  elseif verdict == 'gone' then
    node.up = nil
  elseif verdict == 'errs' or verdict == 'hangs' then
    -- Only a job's fault sets it, since a job's success may have overtaken this check.
    if #args.faults > 0 then node.failing = args.detail end
    for _ = 1, #args.faults do breaker.count_failure(ctx, node, verdict == 'hangs') end
  end
  pools.node_changed(ctx, node)
  for _, fault in ipairs(args.faults) do
    local job = records.job(ctx, fault.job)
    if job and not job.ended then blame.checked(ctx, job, fault.attempt, node, verdict) end
  end
end)

-- Ends a prefill leg: frees its slot and passes what the engine returned to the decode leg.
-- args: job, token, node, handoff (JSON text), prompt_tokens?
-- result: whether the attempt was still this node's

local breaker = require 'nodes.breaker'
local dispatch = require 'dispatch'
local messages = require 'messages'
local records = require 'records'
local slots = require 'attempts.slots'

return dispatch.after(function(ctx, args)
  local job = slots.current_job(ctx, args)
  if not job or job.attempt.prefill ~= args.node then return false end
  local attempt = job.attempt
  attempt.handed_off, attempt.handoff, ctx.changed_jobs[job.id] = ctx.now, args.handoff, true
  breaker.count_success(ctx, records.node(ctx, args.node))
  slots.free(ctx, job, args.node)
  slots.correct_prompt(ctx, job, args.prompt_tokens)
  messages.send_to_node(ctx, attempt.node, 'hand_off', {token = attempt.token, handoff = args.handoff})
  return true
end)

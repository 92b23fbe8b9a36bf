-- Ends a prefill leg: frees its slot and passes what the engine returned to the decode leg.
-- args: job, token, node, handoff (JSON text), prompt_tokens?
-- result: whether the attempt was still this node's

local job = fenced(args.job, args.token, args.node)
if not job or job.attempt.prefill ~= args.node then return false end
local attempt = job.attempt
attempt.handed_off, attempt.handoff, changed_jobs[job.id] = now, args.handoff, true
count_success(get_node(args.node))
free_slot(job, args.node)
correct_prompt(job, args.prompt_tokens)
tell(attempt.node, 'hand_off', {token = attempt.token, handoff = args.handoff})
return true

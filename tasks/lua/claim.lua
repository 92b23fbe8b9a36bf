-- A node takes up its leg of an attempt. Claiming again is harmless.
-- args: job, token, node
-- result: the job, or null if the attempt is over

local job = fenced(args.job, args.token, args.node)
if not job then return nil end
local attempt = job.attempt
if attempt.node == args.node then
  attempt.claimed = attempt.claimed or now
  if call('EXISTS', P .. 'log:' .. job.id) == 0 then job.weights = get_node(args.node).spec.weights end
else
  attempt.prefill_claimed = attempt.prefill_claimed or now
end
if attempt.claimed and (attempt.prefill_claimed or not attempt.prefill) then attempt.claim_by = nil end
changed_jobs[job.id] = true
return job

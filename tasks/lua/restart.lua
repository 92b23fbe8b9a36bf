-- Empties a job's log so that its attempt can start over, unless a client may have seen some of it.
-- args: job, token, node
-- result: whether the log is now empty

local job = fenced(args.job, args.token, args.node)
if not job or job.attempt.node ~= args.node then return false end
if job.attempt.restarted and call('EXISTS', P .. 'log:' .. job.id) == 0 then return true end
if job.seen then return false end
Text.drop_answer(job)
job.weights, job.attempt.restarted, changed_jobs[job.id] = weights_of(get_node(args.node), job.model), true, true
-- Generating the same text again is no progress, however far it gets.
job.repeats = true
return true

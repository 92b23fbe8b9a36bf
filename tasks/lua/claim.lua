-- A node takes up its leg of an attempt. Claiming again is harmless.
-- args: job, token, node
-- result: the job, or null if the attempt is over

local job = fenced(args.job, args.token, args.node)
if job then take_up(job, args.node) end
return job

-- Reads a job, and makes the gateway one of its watchers. The gateway reads the log itself.
-- args: job, gateway, seen? (entries go to a client as they come), linger? (that client is still reading)
-- result: {job, length} or null

local job = get_job(args.job)
if not job then return nil end
watch(job, args.gateway)
if args.seen then mark_seen(job) end
if args.linger then History.linger(job) end
return {job = job, length = job.ended and job.length or call('LLEN', P .. 'log:' .. job.id)}

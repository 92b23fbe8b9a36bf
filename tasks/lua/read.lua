-- Reads a job and a page of its log together, and makes the gateway one of its watchers.
-- args: job, start, count, gateway, seen? (the entries go to a client as they come)
-- result: {job, length} or null; raw: the entries

local job = get_job(args.job)
if not job then return nil end
watch(job, args.gateway)
if args.seen then mark_seen(job) end
local key = P .. 'log:' .. job.id
local entries = args.count > 0 and call('LRANGE', key, args.start, args.start + args.count - 1) or {}
return {job = job, length = call('LLEN', key)}, entries

-- A client is still reading an ended job's answer, so its text stays a while longer.
-- args: job
-- result: null

local job = get_job(args.job)
if job then History.linger(job) end

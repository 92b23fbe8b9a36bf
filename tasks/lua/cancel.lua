-- Cancels a job, unless it has ended.
-- args: job, reason
-- result: the job, or null

local job = get_job(args.job)
if job and not job.ended then cancel(job, args.reason) end
return job or nil

-- Cancels a job, unless it has ended.
-- args: job, reason
-- result: the job, or null

local dispatch = require 'dispatch'
local ending = require 'attempts.ending'
local records = require 'records'

return dispatch.after(function(ctx, args)
  local job = records.job(ctx, args.job)
  if job and not job.ended then ending.cancel(ctx, job, args.reason) end
  return job or nil
end)

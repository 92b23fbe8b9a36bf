-- Drops the text of ended jobs now, once their results are kept elsewhere. Their summaries stay.
-- args: jobs
-- result: null

local history = require 'queue.history'
local records = require 'records'
local text = require 'queue.text'

return function(ctx, args)
  for _, id in ipairs(args.jobs) do
    local job = records.job(ctx, id)
    if job and job.unlisted then
      history.forget(ctx, job)
    elseif job and job.ended then
      text.drop(ctx, job)
      job.text_until = math.min(job.text_until, ctx.now)
      history.scrub(ctx, job)
    end
  end
end

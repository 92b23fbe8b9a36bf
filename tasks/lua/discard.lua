-- Drops the text of ended jobs now, once their results are kept elsewhere. Their summaries stay.
-- args: jobs
-- result: null

for _, id in ipairs(args.jobs) do
  local job = get_job(id)
  if job and job.unlisted then
    forget_job(job)
  elseif job and job.ended then
    Text.drop(job)
    job.text_until = min(job.text_until, now)
    scrub(job)
  end
end

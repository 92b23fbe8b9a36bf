-- How a job ends.

-- The causes of an interruption that the job itself may have brought about.
local FAULTS = {node_lost = true, engine_died = true, engine_error = true, stalled = true}

local function finish(job, status, failure, reporter)
  local last = call('LINDEX', P .. 'log:' .. job.id, -1)
  job.length, job.tail = call('LLEN', P .. 'log:' .. job.id), last and last:sub(2, 9) or nil
  if not job.usage and job.length > 0 then
    job.usage = {prompt_tokens = job.prompt_tokens, completion_tokens = job.length, estimated = true}
  end
  if job.attempt then
    release(job, status, failure and failure.code, reporter)
  elseif job.status == 'queued' then
    dequeue(job)
    -- It may have been holding a node for itself.
    stirred[job.model] = true
  end
  job.status, job.ended, job.error = status, now, failure
  job.prefix, job.headers, job.check_at, job.strikes = nil, nil, nil, nil
  changed_jobs[job.id], ended_jobs[job.id] = true, true
  account_end(job)
  remember(job)
  if job.group then
    call('RPUSH', P .. 'done:' .. job.group, job.id)
    call('PEXPIRE', P .. 'done:' .. job.group, job.keep)
  end
  if job.webhook_url then chore('deliver_job_webhook', {job_id = job.id}) end
end

local function cancel(job, text)
  finish(job, 'cancelled', {status = 499, code = 'job_cancelled', message = text})
end

-- What stays of an ended job: its text until `text_until`, and its record while a history list holds it.

local function forget_job(job)
  call('UNLINK', P .. 'job:' .. job.id, P .. 'body:' .. job.id, P .. 'log:' .. job.id)
  call('ZREM', P .. 'due', job.id)
  call('ZREM', P .. 'jobs', job.id)
  call('ZREM', P .. 'jobs:' .. job.owner, job.id)
  jobs[job.id], changed_jobs[job.id] = false, nil
end

-- Parts of a record that came from the client, or that may quote its prompt.
local function holds_text(job)
  return job.metadata or job.webhook_url or (job.error and job.error.detail)
end

local function scrub(job)
  job.metadata, job.webhook_url = nil, nil
  if job.error and job.error.detail then
    job.error.detail, job.error.message = nil, 'The engine refused the request.'
  end
  changed_jobs[job.id] = true
end

local function history_of(job, rules)
  if job.kind == 'batch' then return 'batch' end
  if job.status == 'failed' or job.status == 'expired' then return 'failed' end
  local slow = job.first_token and job.first_token - job.created > rules.slow and job.priority ~= 'batch'
  return slow and 'slow' or 'recent'
end

local function remember(job)
  local rules = get_model(job.model).rules
  job.text_until = now + job.keep
  job.forget_at = max(job.text_until, now + rules.history_age)
  call('PEXPIRE', P .. 'body:' .. job.id, job.keep)
  call('PEXPIRE', P .. 'log:' .. job.id, job.keep)
  if job.idempotency then call('PEXPIRE', P .. 'idempotency:' .. job.idempotency, job.keep) end

  local name = history_of(job, rules)
  local key, size = P .. 'history:' .. name, name == 'recent' and rules.history or ceil(rules.history / 10)
  local excess = call('LPUSH', key, job.id) - size
  call('PEXPIRE', key, rules.history_age)
  -- Two at a time, so that a list shrinks after its size is lowered.
  for _ = 1, min(excess, 2) do
    local old = get_job(call('RPOP', key))
    if old and old.ended and old.text_until <= now then
      forget_job(old)
    elseif old and old.ended then
      old.forget_at, old.unlisted, changed_jobs[old.id] = old.text_until, true, true
    end
  end
end

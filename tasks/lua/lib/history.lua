-- What stays of an ended job: its text until `text_until`, and its record while a history list holds it.

local function forget_job(job)
  call('UNLINK', P .. 'job:' .. job.id)
  Text.drop(job)
  call('ZREM', P .. 'due', job.id)
  call('ZREM', P .. 'jobs', job.id)
  call('ZREM', P .. 'jobs:' .. job.owner, job.id)
  jobs[job.id], changed_jobs[job.id] = false, nil
end

-- Parts of a record that came from the client, or that may quote its prompt.
local function holds_text(job)
  return job.metadata or job.webhook_url or job.faults or (job.error and job.error.detail)
end

local function scrub(job)
  for _, attempt in ipairs(job.faults and job.attempts or {}) do
    if attempt.outcome == 'engine_error' then attempt.detail = nil end
  end
  if job.error and job.error.code == 'attempts_exhausted' then job.error.message = 'The job failed on every attempt.' end
  job.metadata, job.webhook_url, job.faults = nil, nil, nil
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

local History = {}

-- Its record stays for as long as its text does.
function History.drop_oldest(list)
  local job = get_job(call('RPOP', list))
  if job and job.ended and job.text_until <= now then
    forget_job(job)
  elseif job and job.ended then
    job.forget_at, job.unlisted, changed_jobs[job.id] = job.text_until, true, true
  end
end

-- For a slow reader: the text stays for its retention from now, or for as long as a client may read nothing.
function History.linger(job)
  local text_until = now + min(job.keep, 120000)
  if not job.ended or job.text_until <= now or job.text_until >= text_until then return end
  Holdings.keep(job, -1)
  job.text_until, job.forget_at, changed_jobs[job.id] = text_until, max(job.forget_at, text_until), true
  Holdings.keep(job, 1)
  Text.expire(job)
end

local function remember(job)
  local rules = get_model(job.model).rules
  job.text_until = now + job.keep
  job.forget_at = max(job.text_until, now + rules.history_age)
  Text.close(job)
  Text.expire(job)
  Holdings.close(job)
  Holdings.keep(job, 1)
  if job.idempotency then call('PEXPIRE', P .. 'idempotency:' .. job.idempotency, job.keep) end

  local name = history_of(job, rules)
  local key, size = P .. 'history:' .. name, name == 'recent' and rules.history or ceil(rules.history / 10)
  local excess = call('LPUSH', key, job.id) - size
  call('PEXPIRE', key, rules.history_age)
  -- Two at a time, so that a list shrinks after its size is lowered.
  for _ = 1, min(excess, 2) do History.drop_oldest(key) end
end

-- The wait queues of a model. In each class, lanes take turns; in a lane, jobs keep their order of arrival.

-- A lane is a key's jobs. Endpoints that only some nodes serve get their own, and so block no others.
local function lane_of(job)
  local common = job.endpoint == '/v1/chat/completions' or job.endpoint == '/v1/completions'
  return common and job.owner or job.owner .. job.endpoint
end

local function turns_key(model_id, class)
  return P .. 'turns:' .. class .. ':' .. model_id
end

local function lane_key(model_id, class, lane)
  return P .. 'wait:' .. class .. ':' .. lane .. ':' .. model_id
end

-- An interrupted job has its old number, which puts it, and its lane, ahead of all that came since.
local function enqueue(job)
  local lane = lane_of(job)
  job.status, job.queued = 'queued', now
  call('ZADD', lane_key(job.model, job.priority, lane), job.seq, job.id)
  call('ZADD', turns_key(job.model, job.priority), 'LT', job.seq, lane)
  call('ZADD', P .. 'line:' .. job.model, job.seq, job.id)
  count('waiters')
  changed_jobs[job.id], stirred[job.model] = true, true
end

local function dequeue(job, took_turn)
  local lane = lane_of(job)
  local key, turns = lane_key(job.model, job.priority, lane), turns_key(job.model, job.priority)
  call('ZREM', key, job.id)
  call('ZREM', P .. 'line:' .. job.model, job.id)
  if call('EXISTS', key) == 0 then
    call('ZREM', turns, lane)
  elseif took_turn then
    call('ZADD', turns, next_seq(), lane)
  end
  job.waited = (job.waited or 0) + now - job.queued
  job.why = nil
  count('waiters', -1)
end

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

local function join_lane(job)
  local lane = lane_of(job)
  call('ZADD', lane_key(job.model, job.priority, lane), job.seq, job.id)
  call('ZADD', turns_key(job.model, job.priority), 'LT', job.seq, lane)
  job.parked, changed_jobs[job.id], stirred[job.model] = nil, true, true
end

local function leave_lane(job, took_turn)
  local lane = lane_of(job)
  local key, turns = lane_key(job.model, job.priority, lane), turns_key(job.model, job.priority)
  call('ZREM', key, job.id)
  if call('EXISTS', key) == 0 then
    call('ZREM', turns, lane)
  elseif took_turn then
    call('ZADD', turns, next_seq(), lane)
  end
end

-- A job that cannot run for a while waits outside its lane, where it is in nobody's way. The sweep brings it back.
local function park(job, till)
  leave_lane(job)
  job.parked, changed_jobs[job.id] = till, true
end

local function unpark(job)
  if job.parked then join_lane(job) else stirred[job.model] = true end
end

-- An interrupted job has its old number, which puts it, and its lane, ahead of all that came since.
local function enqueue(job)
  job.status, job.queued = 'queued', now
  join_lane(job)
  call('ZADD', P .. 'line:' .. job.model, job.seq, job.id)
  if job.other_model and not job.reached then call('ZADD', P .. 'movable:' .. job.model, job.seq, job.id) end
  count('waiters')
end

local function dequeue(job, took_turn)
  leave_lane(job, took_turn)
  call('ZREM', P .. 'line:' .. job.model, job.id)
  if job.other_model then call('ZREM', P .. 'movable:' .. job.model, job.id) end
  job.waited = (job.waited or 0) + now - job.queued
  job.why, job.parked, job.held_until = nil, nil, nil
  count('waiters', -1)
end

-- A full queue still takes the jobs of a key that has less than an equal share of it.
local function over_its_share(job, most)
  if call('ZCARD', P .. 'line:' .. job.model) < most then return false end
  local own, lanes = 0, 0
  for _, class in ipairs({'interactive', 'normal', 'batch'}) do
    lanes = lanes + call('ZCARD', turns_key(job.model, class))
    own = own + call('ZCARD', lane_key(job.model, class, job.owner))
    for endpoint in pairs(get_model(job.model).endpoints) do
      own = own + call('ZCARD', lane_key(job.model, class, job.owner .. endpoint))
    end
  end
  return own >= most / (lanes + (own == 0 and 1 or 0))
end

-- Records a job, whose body is already stored, and queues it.
-- args: job, rules, max_waiting, gateway?, own_timeout? (the client chose it), key? (a digest to confirm)
-- result: {job, repeated?} or {refused, ...}

local job = args.job
local body_key = P .. 'body:' .. job.id

local function refuse(code, facts)
  call('DEL', body_key)
  facts.refused = code
  return facts
end

local function join(earlier)
  watch(earlier, args.gateway)
  if job.seen then mark_seen(earlier) end
  return {job = earlier, repeated = true}
end

local function key_holds()
  local key = decoded(call('HGET', P .. 'keys', args.key))
  if key then return key.id == job.owner and not key.revoked end
  return job.owner == 'default' and call('EXISTS', P .. 'keys') == 0
end

-- Free slots beside a full queue are of no use to the jobs in it, or they would not be waiting.
local function starts_at_once(model)
  local room = any_room(model) or (job.priority == 'interactive' and batching(model) > batch_floor(model))
  return room and call('EXISTS', lane_key(model.id, job.priority, lane_of(job))) == 0
end

if args.gateway then hear_gateway(args.gateway) end
if get_job(job.id) then return join(get_job(job.id)) end
if args.key and not key_holds() then return refuse('bad_key', {}) end

local earlier = job.idempotency and call('GET', P .. 'idempotency:' .. job.idempotency)
earlier = earlier and get_job(earlier)
if earlier and earlier.digest ~= job.digest then return refuse('idempotency_conflict', {}) end
-- A plain request that ended badly is the very thing that a client repeats, so it runs anew.
if earlier and (earlier.kind ~= 'request' or not earlier.ended or earlier.status == 'completed') then
  call('DEL', body_key)
  return join(earlier)
end

aliases.resolve(job)
local model = get_model(job.model)
if not model or (model.dropped and not model.declared) then return refuse('model_not_found', {}) end
if next(model.endpoints) and not model.endpoints[job.endpoint] then return refuse('unsupported_endpoint', {}) end

-- The prompt's size is an estimate, so only half of it is taken as certain.
local largest = call('ZRANGE', P .. 'budgets:' .. model.id, -1, -1, 'WITHSCORES')[2]
if largest and largest ~= 'inf' and (job.exact_tokens and job.prompt_tokens or job.prompt_tokens / 2) > tonumber(largest) then
  return refuse('context_length_exceeded', {limit = tonumber(largest)})
end
if over_its_share(job, args.max_waiting) and not starts_at_once(model) then
  count('rejections')
  return refuse('queue_full', {limit = args.max_waiting})
end
local unit, retry_in = limits.broken(job)
if unit then return refuse('rate_limit_exceeded', {unit = unit, limit = job.limits[unit], retry_in = retry_in}) end
if call('EXISTS', body_key) == 0 then return refuse('body_missing', {}) end

if not model.rules then
  -- The sender's own are for a Redis that has lost the stored ones.
  model.rules, changed_models[model.id] = decoded(call('GET', P .. 'rules')) or args.rules, true
end
if job.other_model and not model.shares_alias then model.shares_alias, changed_models[model.id] = true, true end
if job.priority == 'interactive' and model.rules.batch_share < 1 and now - (model.chat_at or 0) > 1000 then
  model.chat_at, changed_models[model.id] = now, true
end

if job.kind == 'request' then
  job.wait = model.wait or job.wait
  if model.timeout and not args.own_timeout then job.timeout, job.no_deadline = model.timeout, nil end
  -- A request that wakes a model waits as long as the start may take.
  if model.start and capacity(model) == 0 and model.start > job.wait then
    job.wait, job.timeout = model.start, job.timeout + (args.own_timeout and 0 or model.start - job.wait)
  end
  job.check_at = now + job.grace
end
job.created, job.seq, job.wait_until, job.deadline = now, next_seq(), now + job.wait, now + job.timeout
jobs[job.id] = job
watch(job, args.gateway)
call('PERSIST', body_key)
if job.idempotency then call('SET', P .. 'idempotency:' .. job.idempotency, job.id) end
if job.kind ~= 'batch' then
  call('ZADD', P .. 'jobs', job.seq, job.id)
  call('ZADD', P .. 'jobs:' .. job.owner, job.seq, job.id)
end
add_total(job, 'arrivals', 1)
Holdings.open(job)
enqueue(job)
local line = limits.arrive(job)
line = line and get_job(line)
if line and line.attempt then interrupt(line, 'preempted', 'its key needed the place for another request', line.attempt.node) end
return {job = job}

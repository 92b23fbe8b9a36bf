-- Expiry, a bounded amount at a time. The clock, heartbeats and gateways all run it.

local SWEEP_SIZE = 32

-- When sweeps last came back after a gap. Redis was away for that time, which counts against nobody.
local function note_pulse(interval)
  local pulse = call('HMGET', P .. 'pulse', 'last', 'resumed')
  local resumed = now - (pulse[1] or 0) > 3 * interval and now or tonumber(pulse[2])
  call('HSET', P .. 'pulse', 'last', now, 'resumed', resumed)
  return resumed
end

-- Returns how much of the sweep's budget it used.
local function expire_node(id, resumed, budget)
  local node = get_node(id)
  if not node then return call('ZREM', P .. 'beats', id) end
  local spec = node.spec
  if not node.lost and now < resumed + spec.silence then
    call('ZADD', P .. 'beats', resumed + spec.silence, id)
    return 1
  end
  if not node.lost then
    node.lost = now
    update_node(node)
    missing.add(node)
    fleet_event('lost', spec.name, 'it went silent; jobs that it held: ' .. running(node))
  end
  local taken = vacate(node, 'node_lost', 'the node went silent', budget)
  count('reclaims', taken)
  if running(node) == 0 then
    local forget_at = node.lost - spec.silence + spec.forget
    if now >= forget_at then forget_node(node) else call('ZADD', P .. 'beats', forget_at, id) end
  end
  return max(taken, 1)
end

-- A plain request runs on for its grace period after the last gateway that followed it was heard from.
local function check_watchers(job, resumed)
  local heard = max(resumed, job.unwatched or 0, job.created)
  for _, gateway in ipairs(job.watchers or {}) do
    heard = max(heard, tonumber(call('ZSCORE', P .. 'gateways', gateway) or 0))
  end
  job.check_at = heard + job.grace
  if now >= job.check_at then cancel(job, 'Its gateway went away and nobody picked the job up.') end
end

local function reclaim(job, resumed)
  local attempt = job.attempt
  local timeout = get_node(attempt.node).spec.claim_timeout
  if now < resumed + timeout then
    attempt.claim_by = resumed + timeout
  else
    local slow_prefill = attempt.prefill and attempt.claimed and not attempt.prefill_claimed
    count('reclaims')
    interrupt(job, 'unclaimed', 'the node did not take the attempt up', slow_prefill and attempt.prefill or attempt.node)
  end
end

-- A limit that nobody chose bounds only the waiting. Silence is bounded by the worker.
local function deadline_of(job)
  return job.no_deadline and math.huge or job.deadline
end

local function expire_job(id, resumed)
  local job = get_job(id)
  if not job then return call('ZREM', P .. 'due', id) end
  changed_jobs[id] = true
  if job.ended then
    if now >= job.forget_at then forget_job(job) elseif now >= job.text_until then scrub(job) end
  elseif job.status == 'queued' and now >= min(job.wait_until, deadline_of(job)) then
    count('timeouts')
    finish(job, 'expired', {
      status = 503, code = 'queue_timeout', message = 'No node had room for the job in the time that it may wait.',
    })
  elseif now >= deadline_of(job) then
    finish(job, 'expired', {status = 504, code = 'job_expired', message = 'The job ran past its deadline.'})
  elseif job.attempt and now >= (job.attempt.claim_by or math.huge) then
    reclaim(job, resumed)
  elseif now >= (job.parked or math.huge) then
    unpark(job)
  elseif now >= (job.check_at or math.huge) then
    check_watchers(job, resumed)
  end
end

-- `interval` is how often the caller sweeps. Returns whether more may be overdue.
local function sweep(interval)
  local resumed, budget = note_pulse(interval), SWEEP_SIZE
  for _, id in ipairs(call('ZRANGE', P .. 'beats', '-inf', now, 'BYSCORE', 'LIMIT', 0, budget)) do
    budget = budget - expire_node(id, resumed, budget)
    if budget <= 0 then return true end
  end
  local overdue = call('ZRANGE', P .. 'due', '-inf', now, 'BYSCORE', 'LIMIT', 0, budget)
  for _, id in ipairs(overdue) do expire_job(id, resumed) end
  return #overdue == budget
end

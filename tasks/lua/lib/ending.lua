-- The two ways out of an attempt: the job ends, or it is interrupted and waits again.

-- Causes that are nobody's fault, and those where the job may have killed its node.
local BLAMELESS = {drained = true, preempted = true, busy = true, unreachable = true, unclaimed = true}
local CRASHES = {node_lost = true, engine_died = true, stalled = true}
-- A job that makes some progress each time still stops after this many times its attempts.
local FAULTS_FACTOR = 4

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
  job.prefix, job.headers, job.check_at = nil, nil, nil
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

local function give_up(job)
  local causes = {}
  for _, attempt in ipairs(job.attempts) do
    if not BLAMELESS[attempt.outcome] then
      causes[#causes + 1] = (attempt.culprit or attempt.node_name) .. ': ' .. (attempt.detail or attempt.outcome)
    end
  end
  job.status = 'failed'
  finish(job, 'failed', {
    status = 502, code = 'attempts_exhausted',
    message = 'The job failed on ' .. job.faults .. ' attempts (' .. table.concat(causes, '; ') .. ').',
  })
end

-- `node_id` is the node at fault, or the one that hands the job back.
local function interrupt(job, cause, detail, node_id, reporter)
  local attempt = job.attempt
  local on_prefill = attempt.prefill ~= nil and node_id == attempt.prefill
  local claimed = attempt.claimed
  if on_prefill then claimed, attempt.culprit = attempt.prefill_claimed, attempt.prefill_name end
  release(job, cause, detail, reporter)
  -- Back-pressure is still waiting, so it does not start the wait afresh.
  if cause ~= 'busy' and cause ~= 'unreachable' then job.wait_until = now + job.wait end
  local length = call('LLEN', P .. 'log:' .. job.id)
  local progressed = length > (job.reached or 0) and not job.repeats
  if progressed then job.reached, job.failures, job.suspect = length, nil, nil end
  if cause ~= 'preempted' then job.avoid = node_id end
  if claimed and not BLAMELESS[cause] then
    job.faults = (job.faults or 0) + 1
    if not progressed then job.failures = (job.failures or 0) + 1 end
    local left = min(job.max_attempts - (job.failures or 0), job.max_attempts * FAULTS_FACTOR - job.faults)
    if left <= 0 then return give_up(job) end
    -- A job on its last attempt is kept apart from other suspects, so one that kills nodes fails alone.
    job.suspect = left == 1 and CRASHES[cause] or nil
  end
  count(cause == 'preempted' and 'preemptions' or 'interruptions')
  enqueue(job)
end

-- Interrupts up to `most` of a node's attempts, and returns how many.
local function vacate(node, cause, detail, most)
  local ids = call('HKEYS', P .. 'live:' .. node.id)
  for i = 1, min(#ids, most) do
    local job = get_job(ids[i])
    if job and job.attempt then
      interrupt(job, cause, detail, node.id)
    else
      -- Only a Redis that evicts loses a running job's record.
      call('HDEL', P .. 'live:' .. node.id, ids[i])
      running_on[node.id], held_on[node.id] = nil, nil
    end
  end
  return min(#ids, most)
end

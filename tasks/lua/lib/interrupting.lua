-- The one way in which an attempt ends without its job: the job goes back to the front of its queue.

-- `node_id` is the node at fault, or the one that hands the job back.
-- `refusal` is the job's error if the request turns out to be the cause.
local function interrupt(job, cause, detail, node_id, reporter, refusal)
  local attempt = job.attempt
  local claimed = attempt.claimed
  if attempt.prefill ~= nil and node_id == attempt.prefill then
    claimed, attempt.culprit = attempt.prefill_claimed, attempt.prefill_name
  end
  release(job, cause, detail, reporter)
  local length = call('LLEN', P .. 'log:' .. job.id)
  local progressed = length > (job.reached or 0) and not job.repeats
  if progressed then
    job.reached = length
    blame.progress(job)
  end
  -- A job that was turned away is still waiting, so its wait does not start afresh.
  local turned_away = cause == 'busy' or cause == 'out_of_quota' or cause == 'unreachable' or attempt.on_failing_node
  if progressed or not turned_away then job.wait_until = now + job.wait end
  if cause ~= 'preempted' then job.avoid, job.avoid_too, job.avoid_until = node_id, nil, nil end
  enqueue(job)
  if claimed and FAULTS[cause] then blame.fault(job, attempt, node_id, progressed, refusal) end
  if not job.ended then count(cause == 'preempted' and 'preemptions' or 'interruptions') end
end

-- A node reports that it could not finish its leg.
local function hand_back(job, node, ending)
  local cause, attempt, at_fault = ending.outcome, job.attempt, node.id
  local refused_before = job.attempts and job.attempts[#job.attempts].outcome == 'busy' and job.avoid == node.id
  if cause == 'busy' and not refused_before then
    back_off(node, job.owner, ending.pause)
  elseif cause == 'out_of_quota' then
    rest(node, ending.detail)
  elseif cause == 'unreachable' then
    -- Until a heartbeat says otherwise, so that no job comes straight back to a dead engine.
    node.up, changed_nodes[node.id] = nil, true
  elseif cause == 'stalled' and attempt.prefill and not (attempt.handed_off or attempt.first_token) then
    -- The decode leg can do nothing until the prefill leg is done.
    at_fault = attempt.prefill
  end
  interrupt(job, cause, ending.detail, at_fault, node.id, ending.error)
  -- The same job refused again says nothing new of the node, so only the job waits.
  if cause == 'busy' and refused_before then job.avoid_until = now + ending.pause end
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

-- Tells a bad request from a bad node, by evidence.
--
-- A fault gives its job a strike, and has the node checked with a request that any engine can answer.
-- A node is blamed if it fails that check, or if the job later succeeds on another node. A job is given up when
-- its strikes add up to its attempts, or when it has failed on two nodes that passed. Progress clears its strikes.
--
-- A strike is {attempt, nodes, weight, unchecked?, checks_due?, passed?, refusal?}. Its first node reported it.

local blame = {}
do
  -- Longer than workers/checks.py takes.
  local CHECKS_TAKE = 15000
  -- A job that makes some progress each time still stops after this many times its attempts.
  local FAULTS_FACTOR = 4
  -- The first and the longest pause before a job returns to a node. Each is four times the one before.
  local PAUSES = {request = {500, 10000}, job = {1000, 60000}, batch = {1000, 60000}}

  local function pause_of(job)
    local first, longest = unpack(PAUSES[job.kind])
    return min(first * 4 ^ min(max((job.setbacks or 0) - 1, 0), 8), longest)
  end

  local function give_up(job, refusal)
    local causes = {}
    for _, attempt in ipairs(job.attempts) do
      if FAULTS[attempt.outcome] then
        causes[#causes + 1] = (attempt.culprit or attempt.node_name) .. ': ' .. (attempt.detail or attempt.outcome)
      end
    end
    finish(job, 'failed', refusal or {
      status = 502, code = 'attempts_exhausted',
      message = 'The job failed on ' .. job.faults .. ' attempts (' .. table.concat(causes, '; ') .. ').',
    })
  end

  -- The weight of the strikes that `counts` takes, and on how many nodes the request itself may be the cause.
  local function tally(job, counts)
    local weight, nodes_seen, refusers = 0, {}, 0
    for _, strike in ipairs(job.strikes or {}) do
      local open = strike.unchecked and now < strike.checks_due
      if counts == 'all' or not open then
        weight = weight + strike.weight
        if (open or strike.passed) and not nodes_seen[strike.nodes[1]] then
          nodes_seen[strike.nodes[1]], refusers = true, refusers + 1
        end
      end
    end
    return weight, refusers
  end

  local function on_last_attempt(job)
    return job.max_attempts - tally(job, 'all') <= 1
  end

  local function beyond_hope(job, counts)
    local weight, refusers = tally(job, counts)
    return weight >= job.max_attempts or refusers >= 2
  end

  -- Ends a waiting job, holds it until its nodes have been checked, or lets it go on.
  local function decide(job)
    local last = job.strikes and job.strikes[#job.strikes]
    local refusal = last and last.passed and last.refusal or nil
    if refusal or beyond_hope(job, 'checked') or (job.faults or 0) >= job.max_attempts * FAULTS_FACTOR then
      job.bad_request = last and last.passed
      return give_up(job, refusal)
    end
    job.held_until = beyond_hope(job, 'all') and last.checks_due or nil
    -- A job on its last attempt is kept apart from other suspects, so one that kills nodes fails alone.
    job.suspect = last and not last.passed and on_last_attempt(job) or nil
  end

  local function legs_of(attempt, node_id)
    -- Until the first token, either leg of a split job can fail for the other's sake.
    if not attempt.prefill or attempt.first_token then return {node_id} end
    return {node_id, node_id == attempt.prefill and attempt.node or attempt.prefill}
  end

  local function ask_for_checks(job, strike)
    strike.unchecked, strike.checks_due = #strike.nodes, now + CHECKS_TAKE
    for _, id in ipairs(strike.nodes) do
      tell(id, 'check', {job = job.id, attempt = strike.attempt, model = job.model, endpoint = job.endpoint})
    end
  end

  -- The job is waiting again after `attempt`, which ended in a fault on that node.
  function blame.fault(job, attempt, node_id, progressed, refusal)
    local strike = {attempt = attempt.number, nodes = legs_of(attempt, node_id), weight = 1, refusal = refusal}
    local lost = attempt.outcome == 'node_lost'
    job.setbacks = (job.setbacks or 0) + 1
    job.avoid_until, job.avoid_too = now + pause_of(job), strike.nodes[2]
    if attempt.on_failing_node and job.kind ~= 'request' and not lost then
      -- It was only a trial, and nobody is waiting for an error.
      local node = get_node(node_id)
      return node and node.failing and count_failure(node)
    end
    -- Workers are killed and frozen far more often than a request brings one down.
    if progressed then strike.weight = 0 elseif lost and not on_last_attempt(job) then strike.weight = 0.5 end
    if not lost then ask_for_checks(job, strike) end
    job.faults, job.strikes = (job.faults or 0) + 1, job.strikes or {}
    table.insert(job.strikes, strike)
    decide(job)
  end

  function blame.progress(job)
    job.strikes, job.setbacks, job.suspect = nil, nil, nil
  end

  local function note_culprit(job, strike, node)
    for _, attempt in ipairs(job.attempts or {}) do
      if attempt.number == strike.attempt then attempt.culprit = attempt.prefill == node.id and node.spec.name or nil end
    end
  end

  -- `verdict` is what a check found of the node: works, busy, errs, hangs or gone.
  function blame.checked(job, number, node, verdict)
    for _, strike in ipairs(job.strikes or {}) do
      if strike.attempt == number and strike.unchecked and strike.checked_by ~= node.id then
        strike.unchecked, strike.checked_by = strike.unchecked - 1, node.id
        if verdict == 'works' then
          strike.passed = strike.unchecked == 0 or nil
        else
          strike.unchecked = 0
          if verdict ~= 'busy' then note_culprit(job, strike, node) end
          -- An engine that answers everything with an error was seldom broken by one request.
          local excused = verdict == 'errs' and job.kind ~= 'request'
          if excused or node.id ~= strike.nodes[1] then strike.weight = strike.weight / 2 end
        end
        if strike.unchecked == 0 then strike.unchecked = nil end
        changed_jobs[job.id] = true
        if job.status ~= 'queued' then return end
        unpark(job)
        decide(job)
        -- Several nodes may be failing for one reason, and the job must not spend its attempts finding them all.
        if verdict == 'errs' and not job.ended and #job.strikes > 1 then
          job.held_until = max(job.held_until or 0, job.avoid_until)
        end
        return
      end
    end
  end

  -- What one node could do, those that passed their checks and still failed at it should have done too.
  function blame.success(job)
    local attempt = job.attempt
    for _, strike in ipairs(job.strikes or {}) do
      for _, id in ipairs((strike.passed or strike.unchecked) and strike.nodes or {}) do
        local node = id ~= attempt.node and id ~= attempt.prefill and get_node(id)
        -- One bad leg fails many jobs at once, so those count as one against the other.
        if node and not (strike.nodes[2] and node.fails and now - node.failed < CHECKS_TAKE) then
          count_failure(node)
          update_node(node)
        end
      end
    end
  end
end

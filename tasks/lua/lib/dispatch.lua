-- Pairs waiting jobs with free slots. Its work is bounded; what is left over goes on after a wake-up.

local MOST_SKIPPED, MOST_PREEMPTED = 16, 4

local function any_room(model)
  return #candidates(model, 'mixed') > 0 or (#candidates(model, 'prefill') > 0 and #candidates(model, 'decode') > 0)
end

local serve
do
  -- Of a lane's jobs that pause after a fault, so many keep their place, ready for any other node.
  local PAUSED_IN_LANE = 4
  local SET_ASIDE = 5000

  -- No slot is taken yet, so an error here costs only this job some time.
  local function find_node(job, model, pass)
    local choice, why = choose(job, model, pass)
    for _ = 1, job.priority == 'interactive' and MOST_PREEMPTED or 0 do
      if choice or why == 'affinity' or now < (job.held_until or 0) or not preempt(model, job) then break end
      choice, why = choose(job, model, pass)
    end
    return choice, why
  end

  local function out_of_quota(job, model)
    local node = candidates(model, 'mixed')[1]
    if job.kind ~= 'request' or not (node and resting(node)) or in_service(model.id) then return false end
    finish(job, 'failed', {status = 429, code = 'insufficient_quota', message = node.resting})
    return true
  end

  -- Returns whether the job has left its lane. `ahead` is how many of that lane were passed over.
  local function place(job, model, pass, ahead)
    local fine, choice, why = pcall(find_node, job, model, pass)
    if fine and choice then
      assign(job, model, choice)
      count_turn(job, model)
      return true
    end
    if not fine then
      if not job.set_aside then fleet_event('error', job.id, 'it could not be placed: ' .. error_text(choice)) end
      why, job.set_aside = 'error', true
    end
    if why ~= 'full' and job.why ~= why then job.why, changed_jobs[job.id] = why, true end
    if why == 'error' then
      park(job, now + SET_ASIDE)
    elseif why == 'pause' and ahead >= PAUSED_IN_LANE then
      park(job, now < (job.held_until or 0) and job.held_until or job.avoid_until)
    end
    return job.parked or (why == 'quota' and out_of_quota(job, model))
  end

  -- Lanes that could not move go to the back, if they may be hiding others.
  local function make_way(turns, blocked)
    if call('ZCARD', turns) <= MOST_SKIPPED then return end
    for lane in pairs(blocked) do call('ZADD', turns, 'XX', next_seq(), lane) end
  end

  -- Places up to `quota` jobs of a class, a job from each lane in turn. Passing over one lane's jobs never
  -- keeps another lane, or another class, from its turn.
  function serve(model, class, pass, quota, shelter)
    local turns, skipped, skips = turns_key(model.id, class), {}, 0
    repeat
      local found = false
      for _, lane in ipairs(call('ZRANGE', turns, 0, MOST_SKIPPED - 1)) do
        if quota <= 0 or placements_left <= 0 then return end
        local room = any_room(model)
        if not room and (class ~= 'interactive' or batching(model) == 0) then return end
        local key, at = lane_key(model.id, class, lane), skipped[lane] or 0
        local looked_at = at == 0 or skips < MOST_SKIPPED
        local id = looked_at and call('ZRANGE', key, at, at)[1]
        local job = id and get_job(id)
        found = found or id
        if not looked_at then
          pass.behind = true
        elseif id and not job then
          -- Only a Redis that evicts loses a waiting job's record.
          call('ZREM', key, id)
          count('waiters', -call('ZREM', P .. 'line:' .. model.id, id))
          placements_left = placements_left - 1
        elseif job and place(job, model, pass, at) then
          placements_left = placements_left - 1
          if job.attempt then job.attempt.sheltered, quota = shelter, quota - 1 end
        elseif job then
          if not room then return end
          skipped[lane], skips = at + 1, skips + 1
        elseif at == 0 then
          call('ZREM', turns, lane)
        end
      end
    until not found
    if skips >= MOST_SKIPPED then make_way(turns, skipped) end
  end
end

local function wake(model, delay)
  local node = candidates(model, 'mixed')[1] or candidates(model, 'prefill')[1]
  tell(node.id, 'wake', {model = model.id, delay = delay})
end

local function dispatch(model)
  aliases.rescue(model)
  local cap = batch_cap(model)
  for _ = 1, cap < math.huge and MOST_PREEMPTED or 0 do
    if batching(model) <= cap or not preempt(model) then break end
  end
  local why
  if call('EXISTS', P .. 'line:' .. model.id) == 1 then
    local pass = {held = 0, holding = {}, reserved = reserved}
    local owed = batch_due(model)
    if owed > 0 then serve(model, 'batch', pass, owed, batch_floor(model) == 0 or nil) end
    serve(model, 'interactive', pass, math.huge)
    serve(model, 'normal', pass, math.huge)
    serve(model, 'batch', pass, cap < math.huge and cap - batching(model) or cap)

    -- With no slot free, the end of a hold changes nothing.
    if pass.hold_ends and pass.hold_ends ~= model.hold_ends and any_room(model) then
      model.hold_ends, changed_models[model.id] = pass.hold_ends, true
      wake(model, pass.hold_ends - now)
    end
    if placements_left <= 0 and any_room(model) then
      why = 'dispatching'
      wake(model, 0)
    elseif pass.behind then
      why = 'behind'
    elseif cap < math.huge and batching(model) >= cap then
      why = 'batch_share'
    end
  end
  if model.why ~= why then model.why, changed_models[model.id] = why, true end
end

-- Where models share a node, the higher class goes first and then the longer wait.
local function urgency(id)
  for place, class in ipairs({'interactive', 'normal', 'batch'}) do
    if call('EXISTS', turns_key(id, class)) == 1 then
      return place * 1e14 + call('ZRANGE', turns_key(id, class), 0, 0, 'WITHSCORES')[2]
    end
  end
  return math.huge
end

local function dispatch_round()
  local ids, order = {}, {}
  for id in pairs(stirred) do ids[#ids + 1] = id end
  stirred = {}
  if #ids > 1 then
    for _, id in ipairs(ids) do order[id] = urgency(id) end
    table.sort(ids, function(a, b) return order[a] < order[b] end)
  end
  for _, id in ipairs(ids) do
    local model = get_model(id)
    -- A model has rules from its first job on.
    if model and model.rules then
      -- Redis undoes nothing, so what was placed before an error must still be saved.
      local fine, problem = pcall(dispatch, model)
      if not fine and model.why ~= 'error' then
        model.why, changed_models[id] = 'error', true
        fleet_event('error', id, 'its jobs could not be placed: ' .. error_text(problem))
      end
    end
    stirred[id] = nil
  end
end

-- Preempting for one model frees slots that others may use, hence more than one round.
local function dispatch_stirred()
  for _ = 1, 3 do
    if next(stirred) then dispatch_round() end
  end
end

-- Pairs waiting jobs with free slots. Its work is bounded; what is left over goes on after a wake-up.

local MOST_SKIPPED, MOST_PREEMPTED = 16, 4

local function any_room(model)
  return #candidates(model, 'mixed') > 0 or (#candidates(model, 'prefill') > 0 and #candidates(model, 'decode') > 0)
end

local function place(job, model, pass)
  local choice, why = choose(job, model, pass)
  for _ = 1, job.priority == 'interactive' and MOST_PREEMPTED or 0 do
    if choice or why == 'affinity' or not preempt(model, job) then break end
    choice, why = choose(job, model, pass)
  end
  if choice then
    assign(job, model, choice)
    count_turn(job, model)
    placements_left = placements_left - 1
    return true
  end
  if why ~= 'full' and job.why ~= why then job.why, changed_jobs[job.id] = why, true end
  return false
end

-- Places up to `quota` jobs of a class, a job from each lane in turn.
local function serve(model, class, pass, quota, shelter)
  local skipped = {}
  repeat
    local found = false
    for _, lane in ipairs(call('ZRANGE', turns_key(model.id, class), 0, MOST_SKIPPED - 1)) do
      if quota <= 0 or placements_left <= 0 or pass.skipped >= MOST_SKIPPED then return end
      local room = any_room(model)
      if not room and (class ~= 'interactive' or batching(model) == 0) then return end
      local key, at = lane_key(model.id, class, lane), skipped[lane] or 0
      local id = call('ZRANGE', key, at, at)[1]
      local job = id and get_job(id)
      found = found or id
      if id and not job then
        -- Only a Redis that evicts loses a waiting job's record.
        call('ZREM', key, id)
        count('waiters', -call('ZREM', P .. 'line:' .. model.id, id))
        pass.skipped = pass.skipped + 1
      elseif job and place(job, model, pass) then
        job.attempt.sheltered, quota = shelter, quota - 1
      elseif job then
        if not room then return end
        skipped[lane], pass.skipped = at + 1, pass.skipped + 1
      elseif at == 0 then
        call('ZREM', turns_key(model.id, class), lane)
      end
    end
  until not found
end

local function wake(model, delay)
  local node = candidates(model, 'mixed')[1] or candidates(model, 'prefill')[1]
  tell(node.id, 'wake', {model = model.id, delay = delay})
end

local function dispatch(model)
  local cap = batch_cap(model)
  for _ = 1, cap < math.huge and MOST_PREEMPTED or 0 do
    if batching(model) <= cap or not preempt(model) then break end
  end
  local why
  if call('EXISTS', P .. 'line:' .. model.id) == 1 then
    local pass = {skipped = 0, held = 0, holding = {}, reserved = reserved}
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
    if pass.skipped >= MOST_SKIPPED then
      why = 'behind'
    elseif placements_left <= 0 and any_room(model) then
      why = 'dispatching'
      wake(model, 0)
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
    if model and model.rules then dispatch(model) end
    stirred[id] = nil
  end
end

-- Preempting for one model frees slots that others may use, hence more than one round.
local function dispatch_stirred()
  for _ = 1, 3 do
    if next(stirred) then dispatch_round() end
  end
end

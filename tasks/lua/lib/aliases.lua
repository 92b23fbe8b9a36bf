-- An alias may share its requests between two models. While one of them cannot serve, the other takes them all.

local aliases = {}
do
  local LOOK_AGAIN = 250

  -- A model that sleeps keeps its jobs, since they are what wakes it.
  local function asleep(model)
    local pools = P .. 'pool:'
    return model.start and call('EXISTS', pools .. 'mixed:' .. model.id, pools .. 'decode:' .. model.id) == 0
  end

  local function stranded(model)
    return not model or not (in_service(model.id) or asleep(model))
  end

  local function can_take(id, job)
    local model = get_model(id)
    return model and model.endpoints[job.endpoint] and in_service(id)
  end

  -- Gives a new job its model, and the other one to which it may still be moved.
  function aliases.resolve(job)
    local alias = decoded(call('HGET', P .. 'aliases', job.model))
    if not alias then return end
    local first, second = alias.model, alias.previous
    if math.random() * 100 >= alias.percent then first, second = second, first end
    job.model = first
    if not second or second == first or alias.percent == 0 then return end
    if stranded(get_model(first)) and can_take(second, job) then first, second = second, first end
    job.model, job.other_model = first, second
  end

  local function move(job)
    dequeue(job)
    add_total(job, 'moved', 1)
    job.model, job.other_model = job.other_model, job.model
    local model = get_model(job.model)
    model.rules, model.shares_alias = model.rules or get_model(job.other_model).rules, true
    changed_models[model.id] = true
    add_total(job, 'arrivals', 1)
    enqueue(job)
    -- Its gateway reads the record again, and so names the right model.
    frame(job, 0, 0)
  end

  -- Moves waiting jobs off a model that has stopped serving. An answer that has begun stays with its model.
  function aliases.rescue(model)
    local key = P .. 'movable:' .. model.id
    local ids = model.shares_alias and call('ZRANGE', key, 0, MOST_PLACED) or {}
    if #ids == 0 or not stranded(model) then return end
    local left
    for i, id in ipairs(ids) do
      local job = get_job(id)
      if not job then
        call('ZREM', key, id)
      elseif i <= MOST_PLACED and can_take(job.other_model, job) then
        move(job)
      else
        left = left or job
      end
    end
    -- There may be no node whose heartbeat would bring us here again.
    if left and not left.parked then park(left, now + LOOK_AGAIN) end
  end
end

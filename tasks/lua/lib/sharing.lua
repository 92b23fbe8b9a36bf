-- How batch jobs share a model's slots: they keep a floor, may be capped while people chat, and give way.

local CHAT_LINGERS = 10000
-- With fewer slots, one whole slot is far more than the floor, so batches get a share of the turns.
local SLOTS_FOR_A_FLOOR = 10

local function capacity(model)
  return (model.slots.mixed or 0) + (model.slots.decode or 0)
end

local function batching(model)
  return call('ZCARD', P .. 'batching:' .. model.id)
end

local function batch_floor(model)
  local slots = capacity(model)
  return slots >= SLOTS_FOR_A_FLOOR and ceil(slots * model.rules.batch_floor - 1e-9) or 0
end

local function batch_cap(model)
  local share = model.rules.batch_share
  if share >= 1 or now - (model.chat_at or 0) > CHAT_LINGERS then return math.huge end
  return max(batch_floor(model), floor(capacity(model) * share + 1e-9), share > 0 and 1 or 0)
end

-- How many batch jobs go ahead of every other class now.
local function batch_due(model)
  if call('EXISTS', turns_key(model.id, 'batch')) == 0 then return 0 end
  local passed_over = model.passed_over and (model.passed_over + 1) * model.rules.batch_floor >= 1
  return max(batch_floor(model), passed_over and 1 or 0) - batching(model)
end

local function count_turn(job, model)
  if job.priority == 'batch' then
    if model.passed_over then model.passed_over, changed_models[model.id] = nil, true end
  elseif call('EXISTS', turns_key(model.id, 'batch')) == 1 and batching(model) == 0 then
    model.passed_over, changed_models[model.id] = (model.passed_over or 0) + 1, true
  end
end

-- Interrupts the youngest batch attempt that can go on later and, given a `job`, whose slot it could use.
local function preempt(model, job)
  if batching(model) <= batch_floor(model) then return false end
  for _, id in ipairs(call('ZRANGE', P .. 'batching:' .. model.id, 0, CANDIDATES - 1, 'REV')) do
    local victim = get_job(id)
    local attempt = victim and victim.attempt
    local node = attempt and get_node(attempt.node)
    if not node then
      call('ZREM', P .. 'batching:' .. model.id, id)
    elseif not attempt.sheltered and not (victim.seen and victim.fragile)
      and (not job or (available(node) and running(node) <= limit_of(node) and not unsuited(job, node)
        and (not attempt.prefill or not attempt.handed_off or #candidates(model, 'prefill') > 0))) then
      interrupt(victim, 'preempted', 'an interactive request needed the slot', node.id)
      return true
    end
  end
  return false
end

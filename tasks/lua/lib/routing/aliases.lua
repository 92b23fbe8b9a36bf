-- An alias may share its requests between two models. While one of them cannot serve, the other takes them all.

local lanes = require 'queue.lanes'
local messages = require 'messages'
local pools = require 'nodes.pools'
local records = require 'records'
local totals = require 'queue.totals'

local aliases = {}

local MOST_MOVED, LOOK_AGAIN = 24, 250

-- A model that sleeps keeps its jobs, since they are what wakes it.
local function strands_jobs(ctx, model)
  return not model or not (pools.in_service(ctx, model.id) or (model.start and not pools.any_node(ctx, model.id)))
end

local function can_take(ctx, model_id, job)
  local model = records.model(ctx, model_id)
  return model and model.endpoints[job.endpoint] and pools.in_service(ctx, model_id)
end

-- Gives a new job its model, and the other one to which it may still be moved.
function aliases.resolve(ctx, job)
  local alias = records.decode(ctx.call('HGET', ctx.prefix .. 'aliases', job.model))
  if not alias then return end
  local first, second = alias.model, alias.previous
  if math.random() * 100 >= alias.percent then first, second = second, first end
  job.model = first
  if not second or second == first or alias.percent == 0 then return end
  if strands_jobs(ctx, records.model(ctx, first)) and can_take(ctx, second, job) then first, second = second, first end
  job.model, job.other_model = first, second
end

local function move(ctx, job, old_model)
  local model = records.model(ctx, job.other_model)
  model.rules, model.shares_alias, ctx.changed_models[model.id] = model.rules or old_model.rules, true, true
  ctx.in_hand[job.id] = true
  lanes.dequeue(ctx, job)
  totals.add(ctx, job, 'moved', 1)
  job.model, job.other_model = model.id, old_model.id
  totals.add(ctx, job, 'arrivals', 1)
  lanes.enqueue(ctx, job)
  ctx.in_hand[job.id] = nil
  -- Its gateway reads the record again, and so names the right model.
  messages.add_frame(ctx, job, 0, 0)
end

-- Moves waiting jobs off a model that has stopped serving. An answer that has begun stays with its model.
function aliases.rescue(ctx, model)
  if not model.shares_alias then return end
  local key = ctx.prefix .. 'movable:' .. model.id
  local ids = ctx.call('ZRANGE', key, 0, MOST_MOVED)
  if #ids == 0 or not strands_jobs(ctx, model) then return end
  local left_job
  for i, id in ipairs(ids) do
    local job = records.job(ctx, id)
    if not job then
      ctx.call('ZREM', key, id)
    elseif i <= MOST_MOVED and can_take(ctx, job.other_model, job) then
      move(ctx, job, model)
    else
      left_job = left_job or job
    end
  end
  -- There may be no node whose heartbeat would bring us here again.
  if left_job and not left_job.parked then lanes.park(ctx, left_job, ctx.now + LOOK_AGAIN) end
end

return aliases

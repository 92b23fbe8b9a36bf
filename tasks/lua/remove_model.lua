-- Withdraws a model's declaration, and forgets the model too unless something still needs it.
-- args: model
-- result: "removed", "unknown", or what keeps it known: "nodes", "jobs" or "alias"

local model = get_model(args.model)
if not model then return 'unknown' end
call('HDEL', P .. 'declared', model.id)
model.declared, model.wait, model.timeout, model.start = nil, nil, nil, nil
changed_models[model.id] = true

local function of_model(name) return P .. name .. ':' .. model.id end
if call('EXISTS', of_model('pool:mixed'), of_model('pool:prefill'), of_model('pool:decode')) > 0 then return 'nodes' end
local totals = call('HMGET', of_model('totals'), 'arrivals', 'completed', 'failed', 'cancelled', 'expired', 'moved')
local unfinished = tonumber(totals[1] or 0)
for i = 2, #totals do unfinished = unfinished - (totals[i] or 0) end
if unfinished > 0 then return 'jobs' end
for _, text in ipairs(call('HVALS', P .. 'aliases')) do
  local alias = cjson.decode(text)
  if alias.model == model.id or alias.previous == model.id then return 'alias' end
end
call('HDEL', P .. 'models', model.id)
call('UNLINK', of_model('totals'), of_model('prefixes:new'), of_model('prefixes:old'), of_model('batching'))
changed_models[model.id] = nil
return 'removed'

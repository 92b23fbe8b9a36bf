-- Declares a model or sets a policy. A declared model is listed, and its jobs wait for a node.
-- args: model, and either declaration (JSON text) with wait?, timeout?, start?; or role with policy? (none: the default)
-- result: whether the model exists

local model = args.declaration and ensure_model(args.model) or get_model(args.model)
if not model then return false end
if args.declaration then
  call('HSET', P .. 'declared', model.id, args.declaration)
  model.declared, model.wait, model.timeout, model.start = true, args.wait, args.timeout, args.start
else
  -- The index takes its new order with each node's next heartbeat.
  model.policies[args.role] = args.policy
end
changed_models[model.id] = true
return true

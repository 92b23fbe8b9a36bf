-- Declares a model or sets a policy. A declared model is listed, and its jobs wait for a node.
-- args: model, and either declaration (JSON text) with wait?, timeout?, start?;
--       or role with policy? (none: the default)
-- result: whether the model exists

local records = require 'records'

return function(ctx, args)
  local model = args.declaration and records.ensure_model(ctx, args.model) or records.model(ctx, args.model)
  if not model then return false end
  if args.declaration then
    ctx.call('HSET', ctx.prefix .. 'declared', model.id, args.declaration)
    model.declared, model.wait, model.timeout, model.start = true, args.wait, args.timeout, args.start
  else
    -- The index takes its new order with each node's next heartbeat.
    model.policies[args.role] = args.policy
  end
  ctx.changed_models[model.id] = true
  return true
end

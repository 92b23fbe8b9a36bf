-- A key's webhook secret, made now if it has none. It is a script so that a full Redis takes it too.
-- args: owner, fresh
-- result: the secret

return function(ctx, args)
  local call, prefix = ctx.call, ctx.prefix
  call('HSETNX', prefix .. 'webhooks:secrets', args.owner, args.fresh)
  return call('HGET', prefix .. 'webhooks:secrets', args.owner)
end

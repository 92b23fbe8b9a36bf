-- Replaces an entry of POST /workers, unless it was removed meanwhile.
-- args: id, engine (JSON text)
-- result: null

return function(ctx, args)
  local call, prefix = ctx.call, ctx.prefix
  if call('HEXISTS', prefix .. 'engines', args.id) == 1 then call('HSET', prefix .. 'engines', args.id, args.engine) end
end

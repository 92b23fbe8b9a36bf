-- Takes, renews or (with a ttl of 0) gives up a lease.
-- args: name, holder, ttl
-- result: whether the caller holds it now

return function(ctx, args)
  local call, prefix = ctx.call, ctx.prefix
  local key = prefix .. 'lease:' .. args.name
  if (call('GET', key) or args.holder) ~= args.holder then return false end
  if args.ttl == 0 then call('DEL', key) else call('SET', key, args.holder, 'PX', args.ttl) end
  return args.ttl > 0
end

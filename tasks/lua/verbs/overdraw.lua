-- Writes one piece of a draft to a Redis that is past `maxmemory`, and so refuses the plain command.
-- args: verb, key, place, ttl
-- raw: the piece
-- result: null

return function(ctx, args)
  local call = ctx.call
  call(args.verb, args.key, args.place, ctx.argv[ctx.first_raw])
  call('PEXPIRE', args.key, args.ttl, 'NX')
  call('PEXPIRE', args.key, args.ttl, 'GT')
end

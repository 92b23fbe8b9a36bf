-- Counts a sign-in with a wrong key.
-- args: client, attempt, window, most
-- result: the ms until the client's count starts over, if it has had too many; else 0

return function(ctx, args)
  local call, prefix = ctx.call, ctx.prefix
  local key = prefix .. 'sign_ins:' .. args.client
  if call('SCARD', key) >= args.most and call('SISMEMBER', key, args.attempt) == 0 then
    return math.max(1, call('PTTL', key))
  end
  call('SADD', key, args.attempt)
  call('PEXPIRE', key, args.window, 'NX')
  return 0
end

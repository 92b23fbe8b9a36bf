-- Counts a try to sign in, before its key is looked at, or takes one back that was good.
-- args: client, attempt, window, most, good?
-- result: the ms until the client may try again; 0 if it may now

local key = P .. 'sign_ins:' .. args.client
if args.good then
  call('SREM', key, args.attempt)
  return 0
end
if call('SCARD', key) >= args.most and call('SISMEMBER', key, args.attempt) == 0 then
  return max(1, call('PTTL', key))
end
call('SADD', key, args.attempt)
call('PEXPIRE', key, args.window, 'NX')
return 0

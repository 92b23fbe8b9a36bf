-- Records a browser's sign-in (app/api/sessions.py). A key's oldest sessions end when it has too many.
-- args: id, owner, proof, ttl, most
-- result: null

local own = P .. 'sessions:' .. args.owner
if call('SET', P .. 'session:' .. args.id, args.proof, 'NX', 'PX', args.ttl) then
  if call('LPUSH', own, args.id) > args.most then call('DEL', P .. 'session:' .. call('RPOP', own)) end
  call('PEXPIRE', own, args.ttl)
end

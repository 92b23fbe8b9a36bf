-- Records a batch for the runner to find, and keeps its input for as long as it may run.
-- args: batch, once? (a hashed Idempotency-Key), most (unfinished batches of a key), index_life
-- result: {batch} or {refused}

local batch = args.batch
local once = args.once and P .. 'batch_once:' .. batch.owner .. ':' .. args.once
local earlier = decoded(call('GET', P .. 'batch:' .. (once and call('GET', once) or batch.id)))
if earlier then return earlier.input.id == batch.input.id and {batch = earlier} or {refused = 'conflict'} end

local file = decoded(call('GET', P .. 'file:' .. batch.input.id))
if not file then return {refused = 'no_file'} end
if call('SCARD', P .. 'unfinished:' .. batch.owner) >= args.most then return {refused = 'too_many'} end

batch.status, batch.created, batch.deadline = 'validating', now, now + batch.lifetime
-- The runner ends a batch by its deadline. The extra day is for a runner that was away.
local needed = batch.deadline + DAY
if file.expires < needed then
  file.expires = needed
  call('SET', P .. 'file:' .. file.id, cjson.encode(file), 'PXAT', needed)
  call('PEXPIREAT', P .. 'chunks:' .. file.id, needed)
  call('HSET', P .. 'file_space:' .. file.owner, file.id, file.stored .. ' ' .. needed)
end
call('SADD', P .. 'file_users:' .. file.id, batch.id)
call('PEXPIREAT', P .. 'file_users:' .. file.id, file.expires)
call('SET', P .. 'batch:' .. batch.id, cjson.encode(batch), 'PXAT', needed + batch.keep)
if once then call('SET', once, batch.id, 'PXAT', needed) end
for _, suffix in ipairs({'', ':' .. batch.owner}) do
  call('ZADD', P .. 'batches' .. suffix, 0, batch.id)
  call('SADD', P .. 'unfinished' .. suffix, batch.id)
  call('PEXPIRE', P .. 'batches' .. suffix, args.index_life)
  call('PEXPIRE', P .. 'unfinished' .. suffix, args.index_life)
end
return {batch = batch}

-- Makes a file of an upload whose chunks are all stored. app/batches lists the keys.
-- args: file, keep, index_life
-- result: the file, or null if a chunk is missing

local file = args.file
if call('HLEN', P .. 'chunks:' .. file.id) ~= file.chunks then return nil end
file.created, file.expires = now, now + args.keep
call('SET', P .. 'file:' .. file.id, cjson.encode(file), 'PXAT', file.expires)
call('PEXPIREAT', P .. 'chunks:' .. file.id, file.expires)
call('HSET', P .. 'file_space:' .. file.owner, file.id, file.stored .. ' ' .. file.expires)
for _, index in ipairs({P .. 'files', P .. 'files:' .. file.owner}) do
  call('ZADD', index, 0, file.id)
  call('PEXPIRE', index, args.index_life)
end
return file

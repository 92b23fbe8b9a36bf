-- Makes a file of an upload whose chunks are all stored. app/batches lists the keys.
-- args: file, keep, index_life
-- result: the file, or null if a chunk is missing

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local file = args.file
  if call('HLEN', prefix .. 'chunks:' .. file.id) ~= file.chunks then return nil end
  file.created, file.expires = now, now + args.keep
  call('SET', prefix .. 'file:' .. file.id, cjson.encode(file), 'PXAT', file.expires)
  call('PEXPIREAT', prefix .. 'chunks:' .. file.id, file.expires)
  call('HSET', prefix .. 'file_space:' .. file.owner, file.id, file.stored .. ' ' .. file.expires)
  for _, index in ipairs({prefix .. 'files', prefix .. 'files:' .. file.owner}) do
    call('ZADD', index, 0, file.id)
    call('PEXPIRE', index, args.index_life)
  end
  return file
end

-- Deletes a file, unless a batch still reads it.
-- args: file, owner
-- result: that batch's id, or null

local user = call('SRANDMEMBER', P .. 'file_users:' .. args.file)
if user then return user end
call('UNLINK', P .. 'file:' .. args.file, P .. 'chunks:' .. args.file)
call('HDEL', P .. 'file_space:' .. args.owner, args.file)
call('ZREM', P .. 'files', args.file)
call('ZREM', P .. 'files:' .. args.owner, args.file)

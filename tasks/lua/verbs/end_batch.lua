-- Ends a batch, and makes files of its output.
-- args: batch, step, status, problems?, index_life
-- result: the batch, or null if somebody else has written to it since `step`

local messages = require 'messages'
local records = require 'records'

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local key = prefix .. 'batch:' .. args.batch
  local batch = records.decode(call('GET', key))
  if not batch or batch.ended or (batch.step or 0) ~= args.step then return nil end

  batch.status = batch.cancelling and 'cancelled' or args.status
  batch.ended, batch.problems, batch.waiting = now, args.problems, nil
  local expiry = now + batch.keep
  for _, file in ipairs({batch.output, batch.failures}) do
    if file.chunks then
      file.created, file.expires = now, expiry
      call('SET', prefix .. 'file:' .. file.id, cjson.encode(file), 'PXAT', expiry)
      call('PEXPIREAT', prefix .. 'chunks:' .. file.id, expiry)
      call('HSET', prefix .. 'file_space:' .. file.owner, file.id, file.stored .. ' ' .. expiry)
      for _, index in ipairs({prefix .. 'files', prefix .. 'files:' .. file.owner}) do
        call('ZADD', index, 0, file.id)
        call('PEXPIRE', index, args.index_life)
      end
    end
  end
  call('SET', key, cjson.encode(batch), 'PXAT', expiry)
  call('UNLINK', prefix .. 'settled:' .. batch.id, prefix .. 'done:' .. batch.id)
  for _, set in ipairs({'unfinished', 'unfinished:' .. batch.owner, 'file_users:' .. batch.input.id}) do
    call('SREM', prefix .. set, batch.id)
  end
  if batch.webhook_url then messages.add_chore(ctx, 'deliver_batch_webhook', {batch_id = batch.id}) end
  return batch
end

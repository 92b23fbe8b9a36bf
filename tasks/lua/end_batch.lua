-- Ends a batch, and makes files of its output.
-- args: batch, step, status, problems?, index_life
-- result: the batch, or null if somebody else has written to it since `step`

local key = P .. 'batch:' .. args.batch
local batch = decoded(call('GET', key))
if not batch or batch.ended or (batch.step or 0) ~= args.step then return nil end

batch.status = batch.cancelling and 'cancelled' or args.status
batch.ended, batch.problems, batch.waiting = now, args.problems, nil
local expiry = now + batch.keep
for _, file in ipairs({batch.output, batch.failures}) do
  if file.chunks then
    file.created, file.expires = now, expiry
    call('SET', P .. 'file:' .. file.id, cjson.encode(file), 'PXAT', expiry)
    call('PEXPIREAT', P .. 'chunks:' .. file.id, expiry)
    call('HSET', P .. 'file_space:' .. file.owner, file.id, file.stored .. ' ' .. expiry)
    for _, index in ipairs({P .. 'files', P .. 'files:' .. file.owner}) do
      call('ZADD', index, 0, file.id)
      call('PEXPIRE', index, args.index_life)
    end
  end
end
call('SET', key, cjson.encode(batch), 'PXAT', expiry)
call('UNLINK', P .. 'settled:' .. batch.id, P .. 'done:' .. batch.id)
for _, set in ipairs({'unfinished', 'unfinished:' .. batch.owner, 'file_users:' .. batch.input.id}) do
  call('SREM', P .. set, batch.id)
end
if batch.webhook_url then chore('deliver_batch_webhook', {batch_id = batch.id}) end
return batch

-- Asks the runner to wind a batch down.
-- args: batch
-- result: the batch, or null

local key = P .. 'batch:' .. args.batch
local batch = decoded(call('GET', key))
if batch and not batch.ended and not batch.cancelling then
  batch.status, batch.cancelling = 'cancelling', now
  call('SET', key, cjson.encode(batch), 'KEEPTTL')
end
return batch or nil

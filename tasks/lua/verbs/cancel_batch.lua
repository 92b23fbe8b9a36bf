-- Asks the runner to wind a batch down, unless it has every result already.
-- args: batch
-- result: the batch, or null

local records = require 'records'

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local key = prefix .. 'batch:' .. args.batch
  local batch = records.decode(call('GET', key))
  if batch and not (batch.ended or batch.finalizing or batch.cancelling) then
    batch.status, batch.cancelling = 'cancelling', now
    call('SET', key, cjson.encode(batch), 'KEEPTTL')
  end
  return batch or nil
end

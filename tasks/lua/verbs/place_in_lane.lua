-- A waiting job's place among its key's jobs of its class.
-- args: job
-- result: the place; 1 is next

local lanes = require 'queue.lanes'
local records = require 'records'

return function(ctx, args)
  local job = records.job(ctx, args.job)
  return (job and ctx.call('ZRANK', lanes.key_of(ctx, job), job.id) or 0) + 1
end

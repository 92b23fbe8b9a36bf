-- Lends a worker some ended jobs whose logs are to be packed. If it does not pack them, another will.
-- args: most
-- result: the jobs, or null if none is waiting

local lists = require 'lists'
local records = require 'records'

local LOAN = 30000

return function(ctx, args)
  local key, taken = ctx.prefix .. 'unpacked', {}
  for _, id in ipairs(ctx.call('ZRANGE', key, '-inf', ctx.now, 'BYSCORE', 'LIMIT', 0, 8 * args.most)) do
    local job = records.job(ctx, id)
    if job and job.ended and job.text_until > ctx.now then
      ctx.call('ZADD', key, ctx.now + LOAN, id)
      taken[#taken + 1] = job
      if #taken == args.most then break end
    else
      ctx.call('ZREM', key, id)
    end
  end
  return lists.or_nil(taken)
end

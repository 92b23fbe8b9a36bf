-- Puts a draft of packed blocks in the place of an ended job's log.
-- args: job, tail, draft? (none if the log cannot be packed), blocks, size
-- result: null

local holdings = require 'queue.holdings'
local records = require 'records'
local text = require 'queue.text'

return function(ctx, args)
  local job = records.job(ctx, args.job)
  ctx.call('ZREM', ctx.prefix .. 'unpacked', args.job)
  if not args.draft then return nil end
  local wanted = job and job.ended and not job.packed and job.tail == args.tail and job.text_until > ctx.now
  if not wanted or ctx.call('ZCARD', args.draft) ~= args.blocks then
    ctx.call('UNLINK', args.draft)
    return nil
  end
  local packed = ctx.prefix .. 'packed:' .. job.id
  ctx.call('RENAME', args.draft, packed)
  ctx.call('PEXPIRE', packed, job.text_until - ctx.now)
  ctx.call('UNLINK', text.log_key(ctx, job))
  holdings.keep(ctx, job, -1)
  job.packed, job.log_bytes, ctx.changed_jobs[job.id] = true, args.size, true
  holdings.keep(ctx, job, 1)
end

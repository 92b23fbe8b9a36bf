-- Puts a draft of packed blocks in the place of an ended job's log.
-- args: job, tail, draft? (none if the log cannot be packed), blocks, size
-- result: null

local job = get_job(args.job)
call('ZREM', P .. 'unpacked', args.job)
if not args.draft then return nil end
local wanted = job and job.ended and not job.packed and job.tail == args.tail and job.text_until > now
if not wanted or call('ZCARD', args.draft) ~= args.blocks then
  call('UNLINK', args.draft)
  return nil
end
call('RENAME', args.draft, P .. 'packed:' .. job.id)
call('PEXPIRE', P .. 'packed:' .. job.id, job.text_until - now)
call('UNLINK', P .. 'log:' .. job.id)
Holdings.keep(job, -1)
job.packed, job.log_bytes, changed_jobs[job.id] = true, args.size, true
Holdings.keep(job, 1)

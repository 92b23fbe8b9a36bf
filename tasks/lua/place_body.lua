-- Makes a draft that is complete a job's body, unless the job has one.
-- args: job, draft, size
-- result: null

-- Its end is written first, so a draft that Redis lost on the way is too short.
if call('STRLEN', args.draft) == args.size then call('RENAMENX', args.draft, P .. 'body:' .. args.job) end
call('UNLINK', args.draft)

-- Makes a draft that is complete a job's body, unless the job has one.
-- args: job, draft
-- result: null

if call('EXISTS', args.draft) == 1 and call('RENAMENX', args.draft, P .. 'body:' .. args.job) == 0 then
  call('UNLINK', args.draft)
end

-- Makes a draft that is complete a job's body, unless the job has one.
-- args: job, draft, size
-- result: null

return function(ctx, args)
  -- Its end is written first, so a draft that Redis lost on the way is too short.
  if ctx.call('STRLEN', args.draft) == args.size then
    ctx.call('RENAMENX', args.draft, ctx.prefix .. 'body:' .. args.job)
  end
  ctx.call('UNLINK', args.draft)
end

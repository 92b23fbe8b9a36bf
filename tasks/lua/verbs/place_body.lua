-- Makes a draft that is complete a job's body, unless the job has one.
-- args: job, draft, pieces
-- result: null

return function(ctx, args)
  if ctx.call('HLEN', args.draft) == args.pieces then
    ctx.call('RENAMENX', args.draft, ctx.prefix .. 'body:' .. args.job)
  end
  ctx.call('UNLINK', args.draft)
end

-- Reads a job, and makes the gateway one of its watchers. The gateway reads the log itself.
-- args: job, gateway, streaming? (entries go to a client as they come), linger? (that client is still reading)
-- result: {job, length} or null

local history = require 'queue.history'
local records = require 'records'
local text = require 'queue.text'
local watchers = require 'queue.watchers'

return function(ctx, args)
  local job = records.job(ctx, args.job)
  if not job then return nil end
  watchers.add(ctx, job, args.gateway, args.streaming)
  if args.linger then history.linger(ctx, job) end
  return {job = job, length = job.ended and job.length or text.log_length(ctx, job)}
end

-- A gateway stops following a job. If its client hung up, a plain request that nobody else follows is cancelled.
-- args: job, gateway, hung_up?
-- result: null

local dispatch = require 'dispatch'
local ending = require 'attempts.ending'
local records = require 'records'
local watchers = require 'queue.watchers'

-- Gateways that have open responses are heard twice a second.
local ALIVE = 2000

return dispatch.after(function(ctx, args)
  local job = records.job(ctx, args.job)
  if not job or job.ended then return nil end
  watchers.remove(ctx, job, args.gateway)
  if args.hung_up and job.kind == 'request' and ctx.now - watchers.last_heard(ctx, job) >= ALIVE then
    ending.cancel(ctx, job, 'The client disconnected.')
  end
end)

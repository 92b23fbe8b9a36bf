-- A gateway stops following a job. If its client hung up, a plain request that nobody else follows is cancelled.
-- args: job, gateway, hung_up?
-- result: null

-- Gateways that have open responses are heard twice a second.
local ALIVE = 2000

local job = get_job(args.job)
if not job or job.ended then return nil end
job.watchers = or_nil(filter(job.watchers or {}, function(gateway) return gateway ~= args.gateway end))
job.unwatched, changed_jobs[job.id] = now, true
local followed = filter(job.watchers or {}, function(gateway)
  return now - (call('ZSCORE', P .. 'gateways', gateway) or 0) < ALIVE
end)
if args.hung_up and job.kind == 'request' and #followed == 0 then cancel(job, 'The client disconnected.') end

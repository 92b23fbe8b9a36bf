-- The gateways that follow a job and are sent its frames. One that is dropped still re-reads the log.

local MOST_WATCHERS, GATEWAY_MEMORY = 8, 3600000

local function hear_gateway(gateway)
  if call('ZADD', P .. 'gateways', now, gateway) == 1 then
    call('ZREMRANGEBYSCORE', P .. 'gateways', '-inf', now - GATEWAY_MEMORY)
  end
  call('PEXPIRE', P .. 'gateways', GATEWAY_MEMORY)
end

local function watch(job, gateway)
  if not gateway or job.ended or contains(job.watchers, gateway) then return end
  job.watchers = job.watchers or {}
  table.insert(job.watchers, gateway)
  if #job.watchers > MOST_WATCHERS then table.remove(job.watchers, 1) end
  changed_jobs[job.id] = true
end

-- From now on a client may hold part of the answer, so the job cannot start over.
local function mark_seen(job)
  if not job.seen and not job.ended then job.seen, changed_jobs[job.id] = true, true end
end

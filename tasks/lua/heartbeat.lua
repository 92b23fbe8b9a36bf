-- A node's sign of life. It compares live attempts both ways, sweeps, and dispatches.
-- args: node, interval, attempts ({token: job}), up?, draining?, limit?, tokens?, revivals, note?, readings?
-- result: {stale?, missed? ({token: job}), drain?}, or null if the node must register again

-- Without a clock no probe can clear a verdict, so the worker's own view of its engine takes over.
local VERDICT_LASTS = 60000

local node = get_node(args.node)
if not node then return nil end
local spec = node.spec

if node.lost then
  missing.remove(node.id)
  fleet_event('returned', spec.name, 'it is heard again')
elseif node.note ~= args.note and (node.note == nil or args.note == nil) then
  local trouble = spec.endpoints and 'engine_down' or 'starting'
  fleet_event(args.note and trouble or 'engine_up', spec.name, args.note or 'its engine is ready')
end
if args.draining and not node.draining then fleet_event('draining', spec.name, 'it takes no new jobs') end
if args.revivals ~= node.revivals then
  -- The engine was down and is back: its past says nothing of it, and its cache is gone.
  close_breaker(node)
  node.revivals, node.unhealthy, node.streak, node.failing, node.flushed = args.revivals, nil, nil, nil, node.fed
end
if node.unhealthy and not node.probe and now - node.probed > max(VERDICT_LASTS, 3 * node.probe_interval) then
  node.unhealthy = nil
end
node.beat, node.lost, node.up, node.note = now, nil, args.up, args.note
node.draining, node.limit, node.tokens = args.draining or node.drain, args.limit, args.tokens
call('ZADD', P .. 'beats', now + spec.silence, node.id)
if args.readings then call('HSET', P .. 'node_readings', node.id, args.readings) end
if serving(node) then
  for _, id in ipairs(spec.models or {}) do
    call('ZADD', P .. 'weights:' .. id, 'GT', now + spec.silence, weights_of(node, id))
    call('ZREMRANGEBYSCORE', P .. 'weights:' .. id, '-inf', now)
    call('PEXPIRE', P .. 'weights:' .. id, spec.silence)
  end
end
update_node(node)

local live, missed = call('HGETALL', P .. 'live:' .. node.id), {}
for i = 1, #live, 2 do
  local token = live[i + 1]:match('^%w+')
  if args.attempts[token] then
    args.attempts[token] = nil
  else
    missed[token] = live[i]
    -- An attempt that its worker has dropped is taken back unless it is claimed again.
    local job = get_job(live[i])
    if job and job.attempt and not job.attempt.claim_by and now - job.attempt.started > spec.silence then
      job.attempt.claim_by, changed_jobs[job.id] = now + spec.claim_timeout, true
    end
  end
end
local stale = {}
for token in pairs(args.attempts) do stale[#stale + 1] = token end

sweep(args.interval)
return {stale = or_nil(stale), missed = missed, drain = node.drain}

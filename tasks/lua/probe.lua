-- Sends health probes to the nodes that are due one, and fails the probes that got no answer in time.
-- args: interval, timeout, failures, successes
-- result: whether more may be due

local resumed = tonumber(call('HGET', P .. 'pulse', 'resumed') or 0)
local due = call('ZRANGE', P .. 'probes', '-inf', now, 'BYSCORE', 'LIMIT', 0, SWEEP_SIZE)
for _, id in ipairs(due) do
  local node = get_node(id)
  if not node then
    call('ZREM', P .. 'probes', id)
  elseif node.lost or not node.up then
    -- It gets no jobs as it is, and its worker is watching the engine.
    node.probe, changed_nodes[id] = nil, true
    call('ZADD', P .. 'probes', now + args.interval, id)
  elseif node.probe and node.probe.sent >= resumed then
    judge_probe(node, false, 'a probe got no answer in time')
  else
    node.probe = {
      id = new_id(), sent = now, interval = args.interval, failures = args.failures, successes = args.successes,
    }
    node.probe_interval, changed_nodes[id] = args.interval, true
    call('ZADD', P .. 'probes', now + args.timeout, id)
    tell(id, 'probe', {probe = node.probe.id})
  end
end
return #due == SWEEP_SIZE

-- A node's place in the fleet.

local function leave_pools(node)
  local up = node.up
  node.up = nil
  reindex(node)
  node.up = up
  for _, id in ipairs(node.spec.models or {}) do
    call('ZREM', P .. 'pool:' .. node.spec.role .. ':' .. id, node.id)
  end
end

-- The node must have no live attempts.
local function forget_node(node)
  leave_pools(node)
  call('HDEL', P .. 'nodes', node.id)
  call('HDEL', P .. 'node_info', node.id)
  call('HDEL', P .. 'node_readings', node.id)
  call('ZREM', P .. 'beats', node.id)
  call('ZREM', P .. 'probes', node.id)
  call('UNLINK', P .. 'queue:' .. node.id)
  nodes[node.id], changed_nodes[node.id] = false, nil
end

local function judge_probe(node, passed, detail)
  local probe = node.probe
  node.probe, node.probed = nil, now
  call('ZADD', P .. 'probes', now + probe.interval, node.id)
  -- `streak` counts the probes in a row that disagree with the node's present health.
  node.streak = passed == (node.unhealthy ~= nil) and (node.streak or 0) + 1 or nil
  if node.streak and node.streak >= (passed and probe.successes or probe.failures) then
    node.streak, node.unhealthy = nil, not passed and detail or nil
    fleet_event(passed and 'healthy' or 'unhealthy', node.spec.name, passed and 'its probes pass again' or detail)
  end
  update_node(node)
end

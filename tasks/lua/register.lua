-- Adds a node, or replaces what is known of it after discovery. It gets jobs from its next heartbeat on.
-- args: node, spec, info (JSON text), hint?, paused? (for a new node)
-- result: null

local node, spec = get_node(args.node), args.spec
if node then
  leave_pools(node)
  -- No worker is on its way back with a model that the last engine to have it has dropped.
  for _, id in ipairs(node.spec.models or {}) do
    local pools = P .. 'pool:'
    if call('EXISTS', pools .. 'mixed:' .. id, pools .. 'prefill:' .. id, pools .. 'decode:' .. id) == 0 then
      ensure_model(id).dropped, changed_models[id] = true, true
    end
  end
else
  node = {id = args.node, joined = now, beat = now, paused = args.paused or nil}
  nodes[node.id] = node
  call('ZADD', P .. 'beats', now + spec.silence, node.id)
  call('ZADD', P .. 'probes', now, node.id)
  fleet_event('joined', spec.name, 'it joined as a ' .. spec.role .. ' node')
end
node.spec = spec
missing.replace_by(node)
call('HSET', P .. 'node_info', node.id, args.info)
for _, id in ipairs(spec.models or {}) do
  local model = ensure_model(id)
  -- With no other node serving, what earlier engines offered no longer counts.
  if spec.endpoints and call('EXISTS', P .. 'budgets:' .. id) == 0 then model.endpoints = {} end
  for _, endpoint in ipairs(spec.endpoints or {}) do model.endpoints[endpoint] = true end
  model.dropped = nil
  model.hint, changed_models[id] = model.hint or args.hint, true
  call('ZADD', P .. 'pool:' .. spec.role .. ':' .. id, now, node.id)
end
update_node(node)

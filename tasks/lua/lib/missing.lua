-- Nodes that left without a drain. Each is remembered until it is back, replaced or dismissed.

local missing = {}
do
  local MOST = 1000

  local function stands_in(node, entry)
    return not node.replaces and node.spec.role == entry.role and contains(node.spec.models, entry.model)
  end

  function missing.add(node)
    local spec = node.spec
    if node.draining or not spec.models then return end
    local entry = {id = node.id, name = spec.name, worker = spec.worker, role = spec.role, model = spec.models[1], since = node.beat}
    -- A worker that is started again at once joins before its old node is found to be silent.
    for _, id in ipairs(call('ZRANGE', P .. 'pool:' .. spec.role .. ':' .. entry.model, 0, CANDIDATES - 1, 'REV')) do
      local other = get_node(id)
      if other and not other.lost and other.joined > node.beat and stands_in(other, entry) then
        other.replaces, changed_nodes[id] = node.id, true
        return
      end
    end
    if call('HLEN', P .. 'missing') < MOST then call('HSET', P .. 'missing', node.id, cjson.encode(entry)) end
  end

  function missing.remove(node_id)
    call('HDEL', P .. 'missing', node_id)
  end

  -- A node that joins replaces the one of its name, or else one that had its model and role.
  function missing.replace_by(node)
    local found
    for _, text in ipairs(node.replaces and {} or call('HVALS', P .. 'missing')) do
      local entry = cjson.decode(text)
      if entry.since <= node.joined and (entry.name == node.spec.name or (not found and stands_in(node, entry))) then
        found = entry.id
      end
    end
    if found then missing.remove(found) end
    node.replaces = node.replaces or found
  end
end

-- Which nodes have room. Each pool has an index of them, ordered by tier and then as its policy wants.

local CANDIDATES = 8
local TIER = 1e8

-- By name; lib/policies.lua fills it in.
local policies = {}

-- A name that only a newer release knows is passed over.
local function policy_of(model, role)
  local rules = model.rules or {}
  local own, given = model.policies[role], rules[role .. '_policy']
  if policies[own] or policies[given] then return policies[own] and own or given end
  if role == 'mixed' then return policies[model.hint] and model.hint or 'cache_aware' end
  local general = policy_of(model, 'mixed')
  -- A decode node is handed its cache, so it has no use for affinity.
  return role == 'decode' and general == 'cache_aware' and 'least_loaded' or general
end

-- Load is always read from the set of live attempts.
local function running(node)
  running_on[node.id] = running_on[node.id] or call('HLEN', P .. 'live:' .. node.id)
  return running_on[node.id]
end

-- The prompt tokens and KV blocks of a node's live attempts.
local function held(node)
  if not held_on[node.id] then
    local sum = {tokens = 0, blocks = 0}
    for _, entry in ipairs(call('HVALS', P .. 'live:' .. node.id)) do
      local tokens, blocks = entry:match(' (%d+) (%d+)$')
      sum.tokens, sum.blocks = sum.tokens + tokens, sum.blocks + blocks
    end
    held_on[node.id] = sum
  end
  return held_on[node.id]
end

local function load_of(node, model)
  local role = node.spec.role
  if role ~= 'decode' and ((model.slots.prefill or 0) > 0 or policy_of(model, role) == 'blur') then
    return held(node).tokens
  end
  return running(node)
end

local function weights_of(node, model_id)
  local own = node.spec.model_weights
  return own and own[model_id] or node.spec.weights
end

local function serving(node)
  return node.up and not (node.draining or node.paused or node.lost or node.unhealthy)
end

-- Jobs stop going to a node well before it loses the ones that it has.
local function available(node)
  return serving(node) and now - node.beat <= node.spec.silence / 2
    and now >= (node.open_until or 0) and (node.busy_for or now >= (node.busy_until or 0))
end

-- Its service's quota has run out. It stays in the index, last, so that a job can be told why it gets no node.
local function resting(node)
  return node.resting and now < node.rest_until
end

-- Whether some node of the model is in working order, however full. The largest few stand for all.
local function in_service(model_id)
  local roles = {}
  for _, id in ipairs(call('ZRANGE', P .. 'budgets:' .. model_id, -4 * CANDIDATES, -1)) do
    local node = get_node(id)
    if node and not resting(node) and now >= (node.open_until or 0) then roles[node.spec.role] = true end
    if roles.mixed or (roles.prefill and roles.decode) then return true end
  end
  return false
end

local function limit_of(node)
  -- A half-open breaker lets one job through at a time.
  return node.open_until and 1 or min(node.limit or node.spec.slots, node.spec.slots)
end

local function has_room(node)
  return available(node) and running(node) < limit_of(node)
end

local function pool_key(model_id, role)
  return P .. 'free:' .. role .. ':' .. model_id
end

local function rank(node, model)
  local policy = policy_of(model, node.spec.role)
  if policy == 'round_robin' then return (node.turn or 0) % TIER end
  if policy == 'random' or policy == 'power_of_two' then return math.random(0, TIER - 1) end
  return min(load_of(node, model), 999999) * 100 + math.random(0, 99)
end

-- Call after any change to a node or to its live attempts.
local function reindex(node)
  local spec, room = node.spec, has_room(node)
  local slots = serving(node) and spec.slots or 0
  local gained = slots - (node.counted or 0)
  for _, id in ipairs(spec.models or {}) do
    local model = ensure_model(id)
    if gained ~= 0 then
      model.slots[spec.role] = (model.slots[spec.role] or 0) + gained
      changed_models[id] = true
      if slots > 0 then
        call('ZADD', P .. 'budgets:' .. id, spec.kv_blocks and spec.kv_blocks * spec.block_size or 'inf', node.id)
      else
        call('ZREM', P .. 'budgets:' .. id, node.id)
      end
    end
    if room then
      call('ZADD', pool_key(id, spec.role), resting(node) and 2 ^ 52 or spec.tier * TIER + rank(node, model), node.id)
    else
      call('ZREM', pool_key(id, spec.role), node.id)
    end
  end
  if gained ~= 0 then
    node.counted, changed_nodes[node.id] = slots, true
  end
  candidate_lists = {}
end

local function stir(node)
  for _, id in ipairs(node.spec.models or {}) do stirred[id] = true end
end

local function update_node(node)
  changed_nodes[node.id] = true
  reindex(node)
  stir(node)
end

-- Where a policy that samples starts reading the index: anywhere in the best tier.
local function window_start(key, policy)
  if policy ~= 'random' and policy ~= 'power_of_two' then return 0 end
  local best = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  local peers = best and call('ZCOUNT', key, '-inf', (floor(best / TIER) + 1) * TIER - 1) or 0
  return peers > CANDIDATES and math.random(0, peers - CANDIDATES) or 0
end

-- A few nodes of a pool that have room. Silent ones leave the index until their next heartbeat.
local function candidates(model, role)
  local key = pool_key(model.id, role)
  if candidate_lists[key] then return candidate_lists[key] end
  local found = {}
  for _ = 1, (model.slots[role] or 0) > 0 and 4 or 0 do
    local start = window_start(key, policy_of(model, role))
    local ids = call('ZRANGE', key, start, start + CANDIDATES - 1)
    for _, id in ipairs(ids) do
      local node = get_node(id)
      if node and has_room(node) then found[#found + 1] = node else call('ZREM', key, id) end
    end
    if #found > 0 or #ids == 0 then break end
  end
  candidate_lists[key] = found
  return found
end

-- What keeps jobs off a node that is up: its circuit breaker, back-pressure, and a quota that has run out.
-- The breaker is closed, open until `open_until`, and then half-open until enough successes.

local function close_breaker(node)
  node.open_until, node.trials, node.fails, node.fails_since = nil, nil, nil, nil
end

-- `at_once` is for a hung engine, where each further failure would cost a client a whole deadline.
local function count_failure(node, at_once)
  local rules = node.spec.breaker
  if now - (node.fails_since or 0) > rules.window then node.fails, node.fails_since = 0, now end
  node.fails, node.failed = node.fails + 1, now
  if at_once or node.open_until or node.fails >= rules.failures then
    if now >= (node.open_until or 0) then fleet_event('breaker_opened', node.spec.name, 'its breaker opened') end
    close_breaker(node)
    node.open_until = now + rules.open
  end
  changed_nodes[node.id] = true
end

local function count_success(node)
  if not (node.open_until or node.fails or node.busy_until or node.failing or node.resting) then return end
  node.fails, node.fails_since, node.failing = nil, nil, nil
  node.busy_until, node.busy_for, node.resting, node.rest_until = nil, nil, nil, nil
  if node.open_until and now >= node.open_until then
    node.trials = (node.trials or 0) + 1
    if node.trials >= node.spec.breaker.successes then
      close_breaker(node)
      fleet_event('breaker_closed', node.spec.name, 'its breaker closed')
    end
  end
  changed_nodes[node.id] = true
end

-- A key's own requests may be what the engine turns away, so others go on until it refuses a second key.
local function back_off(node, owner, pause)
  local alone = owner ~= 'default' and (now >= (node.busy_until or 0) or node.busy_for == owner)
  node.busy_until, node.busy_for, changed_nodes[node.id] = now + pause, alone and owner or nil, true
end

local function rest(node, reason)
  local REST = 30000
  if not node.resting then fleet_event('resting', node.spec.name, reason) end
  node.resting, node.rest_until, changed_nodes[node.id] = reason, now + REST, true
end

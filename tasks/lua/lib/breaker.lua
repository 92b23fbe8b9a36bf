-- A node's circuit breaker: closed, open until `open_until`, then half-open until enough successes.

local function close_breaker(node)
  node.open_until, node.trials, node.fails, node.fails_since = nil, nil, nil, nil
end

-- `at_once` is for a stall, where each further failure would cost a client a whole deadline.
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
  if not (node.open_until or node.fails or node.busy_until) then return end
  node.fails, node.fails_since, node.busy_until = nil, nil, nil
  if node.open_until and now >= node.open_until then
    node.trials = (node.trials or 0) + 1
    if node.trials >= node.spec.breaker.successes then
      close_breaker(node)
      fleet_event('breaker_closed', node.spec.name, 'its breaker closed')
    end
  end
  changed_nodes[node.id] = true
end

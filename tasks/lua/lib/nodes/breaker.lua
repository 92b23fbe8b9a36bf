-- What keeps jobs off a node that is up: its circuit breaker, back-pressure, and a quota that has run out.
-- The breaker is closed, open until `open_until`, and then half-open until enough successes.

local messages = require 'messages'

local breaker = {}

local REST = 30000

function breaker.close(node)
  node.open_until, node.trials, node.failures_in_row, node.first_failure_at = nil, nil, nil, nil
end

-- `at_once` is for a hung engine, where each further failure would cost a client a whole deadline.
function breaker.count_failure(ctx, node, at_once)
  local limits, now = node.spec.breaker, ctx.now
  if now - (node.first_failure_at or 0) > limits.window then node.failures_in_row, node.first_failure_at = 0, now end
  node.failures_in_row, node.last_failure_at = node.failures_in_row + 1, now
  if at_once or node.open_until or node.failures_in_row >= limits.failures then
    if now >= (node.open_until or 0) then
      messages.fleet_event(ctx, 'breaker_opened', node.spec.name, 'its breaker opened')
    end
    breaker.close(node)
    node.open_until = now + limits.open
  end
  ctx.changed_nodes[node.id] = true
end

function breaker.count_success(ctx, node)
  if not (node.open_until or node.failures_in_row or node.busy_until or node.failing or node.resting) then return end
  node.failures_in_row, node.first_failure_at, node.failing = nil, nil, nil
  node.busy_until, node.busy_for, node.resting, node.rest_until = nil, nil, nil, nil
  if node.open_until and ctx.now >= node.open_until then
    node.trials = (node.trials or 0) + 1
    if node.trials >= node.spec.breaker.successes then
      breaker.close(node)
      messages.fleet_event(ctx, 'breaker_closed', node.spec.name, 'its breaker closed')
    end
  end
  ctx.changed_nodes[node.id] = true
end

-- A key's own requests may be what the engine turns away, so others go on until it refuses a second key.
function breaker.back_off(ctx, node, owner, pause)
  local alone = owner ~= 'default' and (ctx.now >= (node.busy_until or 0) or node.busy_for == owner)
  node.busy_until, node.busy_for, ctx.changed_nodes[node.id] = ctx.now + pause, alone and owner or nil, true
end

function breaker.rest(ctx, node, reason)
  if not node.resting then messages.fleet_event(ctx, 'resting', node.spec.name, reason) end
  node.resting, node.rest_until, ctx.changed_nodes[node.id] = reason, ctx.now + REST, true
end

return breaker

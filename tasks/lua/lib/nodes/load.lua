-- Whether a node has room. Its load is always read from the set of its live attempts, never from a counter.

local load = {}

function load.running(ctx, node)
  ctx.running_on[node.id] = ctx.running_on[node.id] or ctx.call('HLEN', ctx.prefix .. 'live:' .. node.id)
  return ctx.running_on[node.id]
end

-- The prompt tokens and KV blocks of a node's live attempts.
function load.held(ctx, node)
  if not ctx.held_on[node.id] then
    local sum = {tokens = 0, blocks = 0}
    for _, entry in ipairs(ctx.call('HVALS', ctx.prefix .. 'live:' .. node.id)) do
      local tokens, blocks = entry:match(' (%d+) (%d+)$')
      sum.tokens, sum.blocks = sum.tokens + tokens, sum.blocks + blocks
    end
    ctx.held_on[node.id] = sum
  end
  return ctx.held_on[node.id]
end

-- Call after a change to the node's live attempts.
function load.changed(ctx, node_id)
  ctx.running_on[node_id], ctx.held_on[node_id] = nil, nil
end

function load.is_serving(node)
  return node.up and not (node.draining or node.paused or node.lost or node.unhealthy)
end

-- Jobs stop going to a silent node well before it loses the ones that it has.
function load.is_available(ctx, node)
  local now = ctx.now
  return load.is_serving(node) and now - node.beat <= node.spec.silence / 2
    and now >= (node.open_until or 0) and (node.busy_for or now >= (node.busy_until or 0))
end

-- Its service's quota has run out.
function load.is_resting(ctx, node)
  return node.resting and ctx.now < node.rest_until
end

function load.limit(node)
  -- A half-open breaker lets one job through at a time.
  return node.open_until and 1 or math.min(node.limit or node.spec.slots, node.spec.slots)
end

function load.has_room(ctx, node)
  return load.is_available(ctx, node) and load.running(ctx, node) < load.limit(node)
end

return load

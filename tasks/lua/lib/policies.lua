-- A policy picks one of a few eligible nodes and says why. `context` holds the job, its model and the role;
-- for cache_aware also `cached`, the prompt tokens by node.

-- cache_aware trades this many cached tokens against one more running job, up to MAX_PULL jobs.
local TOKENS_A_JOB, MAX_PULL = 256, 8

-- The node of the lowest score; ties at random.
local function lowest(list, score)
  local best, least, ties = nil, math.huge, 0
  for _, node in ipairs(list) do
    local value = score(node)
    if value < least then least, ties = value, 0 end
    if value == least then
      ties = ties + 1
      if math.random(ties) == 1 then best = node end
    end
  end
  return best, least
end

function policies.least_loaded(list, context)
  local node, load = lowest(list, function(node) return load_of(node, context.model) end)
  return node, 'least loaded (' .. load .. ')'
end

function policies.random(list)
  return list[math.random(#list)], 'at random'
end

function policies.round_robin(list)
  return lowest(list, function(node) return node.turn or 0 end), 'its turn'
end

function policies.power_of_two(list, context)
  local first = math.random(#list)
  local second = #list > 1 and (first + math.random(#list - 1) - 1) % #list + 1 or first
  local by_tokens = list[first].tokens and list[second].tokens
  local node = lowest({list[first], list[second]}, function(node)
    return by_tokens and node.tokens or load_of(node, context.model)
  end)
  return node, by_tokens and 'fewer engine tokens of two' or 'less loaded of two'
end

function policies.blur(list, context)
  local model, tokens, step = context.model, context.job.prompt_tokens, nil
  if context.role == 'decode' then
    step = min(10, call('ZCARD', P .. 'pool:decode:' .. model.id))
  else
    step = min(500, max(100, tokens >= 1000 and tokens / 10 or tokens / 2))
  end
  local _, least = lowest(list, function(node) return load_of(node, model) end)
  local near = filter(list, function(node) return load_of(node, model) < least + step end)
  return near[math.random(#near)], 'at random among ' .. #near .. ' near the least load'
end

local function pull(tokens)
  return min((tokens or 0) / TOKENS_A_JOB, MAX_PULL)
end

function policies.cache_aware(list, context)
  local cached = context.cached
  if not cached then return policies.least_loaded(list, context) end
  -- What every node holds, such as a system prompt, attracts to none and must not use up the pull.
  local _, common = lowest(list, function(node) return cached[node.id] or 0 end)
  local node = lowest(list, function(node)
    local extra = (cached[node.id] or 0) - common
    -- Among equals, the longer match; a new prefix goes where the least has been cached.
    local tie = cached[node.id] and -extra or node.fed or 0
    return running(node) - pull(extra) + 0.01 * tie / (math.abs(tie) + 1e5)
  end)
  if cached[node.id] then return node, 'holds about ' .. cached[node.id] .. ' tokens of the prompt' end
  return node, 'least loaded (' .. running(node) .. '), cold'
end

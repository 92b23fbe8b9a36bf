-- Finds a job its node, or its pair of nodes: filter, narrow, then let the policy pick.

-- Holding a job for less than this is not worth a wake-up.
local LEAST_HOLD = 10
-- Fewer than dispatch looks at, so that held jobs block no others.
local MOST_HELD = 12

local function partners(prefill, decoders)
  return filter(decoders, function(decode) return protocol_between(prefill, decode) end)
end

-- A job may wait for a full node that has its prompt, for as long as computing it elsewhere would take. That
-- counts from when it first passes a slot up: with a long queue, cold prefills would make the queue longer still.
-- Only a few wait for one node, and fewer for one prefix on it, so that a hot prefix spreads.
local function hold(job, rules, chosen, warm, cached, matched, pass)
  if job.tries or pass.held >= MOST_HELD then return false end
  local since, holding = job.held_since or now, pass.holding
  for _, node in ipairs(warm) do
    local gain = cached[node.id] - (cached[chosen.id] or 0)
    local till = since + min(rules.hold, floor(gain * 1000 / rules.prefill_rate))
    local prefix = node.id .. matched[node.id]
    local for_node, for_prefix = holding[node.id] or 0, holding[prefix] or 0
    if till - now >= (job.held_since and 1 or LEAST_HOLD)
      and for_node < node.spec.slots and for_prefix < node.spec.slots / 2
      and available(node) and not has_room(node) and node.spec.tier <= chosen.spec.tier
      and not unsuited(job, node) then
      holding[node.id], holding[prefix], pass.held = for_node + 1, for_prefix + 1, pass.held + 1
      pass.hold_ends = min(pass.hold_ends or till, till)
      if not job.held_since then job.held_since, changed_jobs[job.id] = now, true end
      return true
    end
  end
  return false
end

local function first_leg_candidates(model, warm)
  local list, listed = {}, {}
  for _, source in ipairs({warm, candidates(model, 'mixed'), candidates(model, 'prefill')}) do
    for _, node in ipairs(source) do
      if not listed[node.id] and has_room(node) and contains(node.spec.models, model.id) then
        list[#list + 1], listed[node.id] = node, true
      end
    end
  end
  return list
end

-- Returns {node, reason, prefill?, protocol?}, or nil and why the job must wait.
local function choose(job, model, pass)
  if now < (job.held_until or 0) then return nil, 'pause' end
  if limits.holds_back(job) then return nil, 'key_limit' end
  local role = (model.slots.prefill or 0) > 0 and 'prefill' or 'mixed'
  local policy, warm, cached, matched = policy_of(model, role), {}, nil, nil
  if policy == 'cache_aware' and job.prefix then warm, cached, matched = warm_nodes(job) end

  local list, why = eligible(job, first_leg_candidates(model, warm), pass)
  local decoders, decode_why
  list = filter(list, function(node)
    if node.spec.role == 'mixed' then return true end
    if not decoders then decoders, decode_why = eligible(job, candidates(model, 'decode'), pass) end
    why = why or decode_why or (#decoders > 0 and 'protocol' or 'decode')
    return #partners(node, decoders) > 0
  end)
  if #list == 0 then return nil, why or 'full' end

  local context = {job = job, model = model, role = role, cached = cached}
  local first, reason = policies[policy](shortlist(job, list), context)
  if cached and hold(job, model.rules, first, warm, cached, matched, pass) then return nil, 'affinity' end
  if cached then record_prefix(job, first, cached[first.id] or 0) end
  reason = policy .. ': ' .. reason
  if first.spec.role == 'mixed' then return {node = first, reason = reason} end

  local decode_policy = policy_of(model, 'decode')
  local decode, decode_reason = policies[decode_policy](
    shortlist(job, partners(first, decoders)), {job = job, model = model, role = 'decode'})
  return {
    node = decode, prefill = first, protocol = protocol_between(first, decode),
    reason = 'prefill by ' .. reason .. '; decode by ' .. decode_policy .. ': ' .. decode_reason,
  }
end

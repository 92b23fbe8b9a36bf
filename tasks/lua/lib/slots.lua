-- Taking and freeing slots. An attempt holds one on `node`, and a split one another on `prefill`.

local KEPT_ATTEMPTS = 20

-- An estimate may be too high, so a job never asks for more than a whole node: the engine has the last word.
local function blocks_for(job, node)
  local spec = node.spec
  if not spec.kv_blocks then return 0 end
  local output = spec.role == 'prefill' and 0 or min(job.max_tokens or spec.reserve, spec.reserve)
  return min(ceil(job.prompt_tokens / spec.block_size) + ceil(output / spec.block_size), spec.kv_blocks)
end

local function write_slot(job, node)
  local entry = job.attempt.token .. ' ' .. job.prompt_tokens .. ' ' .. blocks_for(job, node)
  call('HSET', P .. 'live:' .. node.id, job.id, entry)
  running_on[node.id], held_on[node.id] = nil, nil
  reindex(node)
end

local function take_slot(job, node, model)
  if policy_of(model, node.spec.role) == 'round_robin' then
    node.turn, changed_nodes[node.id] = next_seq(), true
  end
  -- The engine's own figure is only as fresh as the last heartbeat.
  if node.tokens then node.tokens, changed_nodes[node.id] = node.tokens + job.prompt_tokens, true end
  if job.suspect then node.suspect, changed_nodes[node.id] = job.id, true end
  write_slot(job, node)
  count('acquires')
  tell(node.id, 'run_attempt', {job = job.id, token = job.attempt.token})
end

local function free_slot(job, node_id, abort)
  local node = get_node(node_id)
  if call('HDEL', P .. 'live:' .. node_id, job.id) == 0 or not node then return end
  running_on[node_id], held_on[node_id] = nil, nil
  if node.suspect == job.id then node.suspect, changed_nodes[node_id] = nil, true end
  count('releases')
  if abort then tell(node_id, 'abort_attempt', {token = job.attempt.token}) end
  reindex(node)
  stir(node)
end

-- Batch attempts are listed under every model of their node, since any of them may need the slot.
local function list_batch_attempt(job, node, listed)
  for _, id in ipairs(node.spec.models or {}) do
    if listed then call('ZADD', P .. 'batching:' .. id, now, job.id) else call('ZREM', P .. 'batching:' .. id, job.id) end
  end
end

local function assign(job, model, choice)
  local node, prefill = choice.node, choice.prefill
  dequeue(job, true)
  job.status, job.tries = 'running', (job.tries or 0) + 1
  job.attempt = {
    number = job.tries, token = new_id(), node = node.id, node_name = node.spec.name, started = now,
    reason = choice.reason, claim_by = now + node.spec.claim_timeout, protocol = choice.protocol,
    prefill = prefill and prefill.id, prefill_name = prefill and prefill.spec.name,
    on_failing_node = (node.failing or (prefill and prefill.failing)) and true or nil,
  }
  changed_jobs[job.id] = true
  if prefill then take_slot(job, prefill, model) end
  take_slot(job, node, model)
  if job.priority == 'batch' then list_batch_attempt(job, node, true) end
  limits.set_running(job, true)
end

-- Ends the current attempt. Its nodes are told to abort it, except the one that is reporting its end.
local function release(job, outcome, detail, reporter)
  local attempt = job.attempt
  local node = get_node(attempt.node)
  free_slot(job, attempt.node, attempt.node ~= reporter)
  if attempt.prefill then free_slot(job, attempt.prefill, attempt.prefill ~= reporter) end
  if job.priority == 'batch' and node then list_batch_attempt(job, node, false) end
  limits.set_running(job, false)
  attempt.ended, attempt.outcome, attempt.detail = now, outcome, detail
  attempt.token, attempt.handoff, attempt.claim_by = nil, nil, nil
  job.attempts = job.attempts or {}
  table.insert(job.attempts, attempt)
  if #job.attempts > KEPT_ATTEMPTS then table.remove(job.attempts, 1) end
  job.attempt, changed_jobs[job.id] = nil, true
end

-- The job, if `token` is still its attempt's and the node still holds a slot for it.
local function fenced(job_id, token, node_id)
  local job = get_job(job_id)
  local attempt = job and job.attempt
  if attempt and attempt.token == token
    and (attempt.node == node_id or (attempt.prefill == node_id and not attempt.handed_off)) then
    return job
  end
end

local function take_up(job, node_id)
  local attempt = job.attempt
  if attempt.node == node_id then
    attempt.claimed = attempt.claimed or now
    if call('EXISTS', P .. 'log:' .. job.id) == 0 then job.weights = weights_of(get_node(node_id), job.model) end
  else
    attempt.prefill_claimed = attempt.prefill_claimed or now
  end
  if attempt.claimed and (attempt.prefill_claimed or not attempt.prefill) then attempt.claim_by = nil end
  changed_jobs[job.id] = true
end

-- The gateway only estimates a prompt's tokens; the node knows.
local function correct_prompt(job, tokens)
  if not tokens or tokens == job.prompt_tokens then return end
  job.prompt_tokens, changed_jobs[job.id] = tokens, true
  local node = get_node(job.attempt.node)
  write_slot(job, node)
  stir(node)
end

-- Whether a node may take a given job, room apart. Each refusal is the reason that the job's record shows.

local function wants_weights(job)
  return job.reached and job.weights
end

-- A client that has seen part of an answer can only be served on the same weights, so its job waits for
-- them for as long as some node that has them is alive.
local function pinned(job)
  return wants_weights(job) and job.seen
    and tonumber(call('ZSCORE', P .. 'weights:' .. job.model, job.weights) or 0) > now
end

-- A job on its last attempt shares its node with no job that has been in a fault, and so may have caused it.
local function endangered(job, node)
  if node.suspect then return job.faults end
  for _, id in ipairs(job.suspect and call('HKEYS', P .. 'live:' .. node.id) or {}) do
    if (get_job(id) or {}).faults then return true end
  end
end

local function unsuited(job, node)
  if not contains(node.spec.endpoints, job.endpoint) then return 'endpoint' end
  if weights_of(node, job.model) ~= job.weights and pinned(job) then return 'weights' end
  if resting(node) then return 'quota' end
  if node.id == job.avoid and now < (job.avoid_until or 0) then return 'pause' end
  if node.busy_for == job.owner and now < node.busy_until then return 'busy' end
  if endangered(job, node) then return 'isolation' end
end

local function free_blocks(node)
  return node.spec.kv_blocks - held(node).blocks
end

-- A node too small ever to hold the job leaves it to a larger one, if there is one.
local function too_small(job, node)
  local budget = node.spec.kv_blocks * node.spec.block_size
  if job.prompt_tokens <= budget then return false end
  local largest = call('ZRANGE', P .. 'budgets:' .. job.model, -1, -1, 'WITHSCORES')[2]
  return largest == 'inf' or tonumber(largest or 0) > budget
end

-- The nodes of `list` that can take the job now. If memory alone keeps it out of all of them, the roomiest
-- is set aside for it in `pass`, so that smaller jobs behind it cannot starve it.
local function eligible(job, list, pass)
  local found, why, roomiest = {}, nil, nil
  for _, node in ipairs(list) do
    local refusal = unsuited(job, node)
    if not refusal and (pass.reserved[node.id] or job.id) ~= job.id then refusal = 'memory' end
    if not refusal and node.spec.kv_blocks then
      if too_small(job, node) then
        refusal = 'memory'
      elseif blocks_for(job, node) > free_blocks(node) then
        refusal = 'memory'
        if not roomiest or free_blocks(node) > free_blocks(roomiest) then roomiest = node end
      end
    end
    if refusal then why = refusal else found[#found + 1] = node end
  end
  if #found == 0 and roomiest then pass.reserved[roomiest.id] = job.id end
  return found, why
end

local function protocol_between(prefill, decode)
  local a, b = prefill.spec, decode.spec
  if a.kind ~= b.kind or a.weights ~= b.weights then return nil end
  for _, protocol in ipairs({'ipc', 'rdma', 'tcp'}) do
    if contains(a.protocols, protocol) and contains(b.protocols, protocol)
      and (protocol ~= 'ipc' or a.host == b.host) then
      return protocol
    end
  end
end

local function filter(list, keep)
  local kept = {}
  for _, each in ipairs(list) do
    if keep(each) then kept[#kept + 1] = each end
  end
  return kept
end

local function prefer(list, keep)
  local kept = filter(list, keep)
  return #kept > 0 and kept or list
end

-- Narrows eligible nodes to the ones that a policy chooses among.
local function shortlist(job, list)
  if #list == 1 then return list end
  if wants_weights(job) then
    list = prefer(list, function(node) return weights_of(node, job.model) == job.weights end)
  end
  if job.avoid then
    list = prefer(list, function(node) return node.id ~= job.avoid and node.id ~= job.avoid_too end)
  end
  local best = math.huge
  for _, node in ipairs(list) do best = min(best, node.spec.tier) end
  return filter(list, function(node) return node.spec.tier == best end)
end

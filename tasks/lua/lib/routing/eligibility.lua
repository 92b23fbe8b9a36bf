-- Whether a node may take a given job, room apart. Each refusal is the reason that the job's record shows.

local lists = require 'lists'
local load = require 'nodes.load'
local pools = require 'nodes.pools'
local records = require 'records'
local slots = require 'attempts.slots'

local eligibility = {}

local function wants_weights(job)
  return job.reached and job.weights
end

-- A client that has seen part of an answer can only be served on the same weights, so its job waits for
-- them for as long as some node that has them is alive.
local function needs_its_weights(ctx, job)
  return wants_weights(job) and job.client_has_output
    and tonumber(ctx.call('ZSCORE', ctx.prefix .. 'weights:' .. job.model, job.weights) or 0) > ctx.now
end

-- A job on its last attempt shares its node with no job that has made no progress since a fault, and so may
-- have caused it.
local function is_kept_apart(ctx, job, node)
  if node.suspect then return job.faults_in_row end
  for _, id in ipairs(job.suspect and ctx.call('HKEYS', ctx.prefix .. 'live:' .. node.id) or {}) do
    local other_job = records.job(ctx, id)
    if other_job and other_job.faults_in_row then return true end
  end
end

-- Why the node cannot take the job, or nil.
function eligibility.obstacle(ctx, job, node)
  if not lists.contains(node.spec.endpoints, job.endpoint) then return 'endpoint' end
  if pools.weights_of(node, job.model) ~= job.weights and needs_its_weights(ctx, job) then return 'weights' end
  if load.is_resting(ctx, node) then return 'quota' end
  if node.id == job.avoid and ctx.now < (job.avoid_until or 0) then return 'pause' end
  if node.busy_for == job.owner and ctx.now < node.busy_until then return 'busy' end
  if is_kept_apart(ctx, job, node) then return 'isolation' end
end

local function free_blocks(ctx, node)
  return node.spec.kv_blocks - load.held(ctx, node).blocks
end

-- A node too small ever to hold the job leaves it to a larger one, if there is one.
local function is_too_small(ctx, job, node)
  local budget = node.spec.kv_blocks * node.spec.block_size
  return job.prompt_tokens > budget and (pools.largest_budget(ctx, job.model) or 0) > budget
end

-- The nodes of `list` that can take the job now, and why another cannot. If memory alone keeps the job out of
-- all of them, the roomiest is reserved for it, so that smaller jobs behind it cannot starve it.
function eligibility.filter(ctx, job, list)
  local found, why, roomiest = {}, nil, nil
  for _, node in ipairs(list) do
    local refusal = eligibility.obstacle(ctx, job, node)
    if not refusal and (ctx.reserved[node.id] or job.id) ~= job.id then refusal = 'memory' end
    if not refusal and node.spec.kv_blocks then
      if is_too_small(ctx, job, node) then
        refusal = 'memory'
      elseif slots.blocks_for(job, node) > free_blocks(ctx, node) then
        refusal = 'memory'
        if not roomiest or free_blocks(ctx, node) > free_blocks(ctx, roomiest) then roomiest = node end
      end
    end
    if refusal then why = refusal else found[#found + 1] = node end
  end
  if #found == 0 and roomiest then ctx.reserved[roomiest.id] = job.id end
  return found, why
end

-- How two nodes can hand a KV cache over, or nil.
function eligibility.protocol_between(prefill_node, decode_node)
  local spec, other_spec = prefill_node.spec, decode_node.spec
  if spec.kind ~= other_spec.kind or spec.weights ~= other_spec.weights then return nil end
  for _, protocol in ipairs({'ipc', 'rdma', 'tcp'}) do
    if lists.contains(spec.protocols, protocol) and lists.contains(other_spec.protocols, protocol)
      and (protocol ~= 'ipc' or spec.host == other_spec.host) then
      return protocol
    end
  end
end

-- Narrows eligible nodes to the ones that a policy chooses among.
function eligibility.shortlist(job, list)
  if #list == 1 then return list end
  if wants_weights(job) then
    list = lists.prefer(list, function(node) return pools.weights_of(node, job.model) == job.weights end)
  end
  if job.avoid then
    list = lists.prefer(list, function(node) return node.id ~= job.avoid and node.id ~= job.avoid_too end)
  end
  local best = math.huge
  for _, node in ipairs(list) do best = math.min(best, node.spec.tier) end
  return lists.filter(list, function(node) return node.spec.tier == best end)
end

return eligibility

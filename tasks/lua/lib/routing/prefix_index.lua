-- For `cache_aware`: which nodes have lately computed which prompt prefixes.
--
-- A job's `prefix` is "hash:tokens" pairs, shortest first. The index maps a hash to "node:mark" pairs, oldest
-- holder first. A mark is the node's `tokens_computed` when it last saw the prefix.
-- There are two generations; when the new one is full, the old one is dropped.

local records = require 'records'

local prefix_index = {}

local TTL = 3600000
local HOLDERS = 6

local function key_of(ctx, job, generation)
  return ctx.prefix .. 'prefixes:' .. generation .. ':' .. job.model
end

local function look_up(ctx, job)
  if ctx.prefix_lookups[job.id] then return ctx.prefix_lookups[job.id] end
  local hashes, tokens = {}, {}
  for hash, size in job.prefix:gmatch('(%x+):(%d+)') do
    hashes[#hashes + 1], tokens[#tokens + 1] = hash, tonumber(size)
  end
  local entries = ctx.call('HMGET', key_of(ctx, job, 'new'), unpack(hashes))
  local older = ctx.call('HMGET', key_of(ctx, job, 'old'), unpack(hashes))
  for i = 1, #hashes do entries[i] = entries[i] or older[i] or '' end
  ctx.prefix_lookups[job.id] = {hashes = hashes, tokens = tokens, entries = entries}
  return ctx.prefix_lookups[job.id]
end

-- A node that has left, was flushed, or has since computed a whole cache of other prompts has lost it.
local function still_cached(node, mark)
  return node and not node.lost and mark > (node.flushed or -1)
    and (node.tokens_computed or 0) - mark < (node.spec.cache_tokens or math.huge)
end

-- The `nodes` that hold some of a job's prompt, longest match first; by node, how many `tokens` and which `hashes`.
function prefix_index.warm_nodes(ctx, job)
  local warm, lookup = {nodes = {}, tokens = {}, hashes = {}}, look_up(ctx, job)
  for i = #lookup.hashes, 1, -1 do
    if lookup.entries[i] ~= lookup.entries[i + 1] then
      for id, mark in lookup.entries[i]:gmatch('(%w+):(%d+)') do
        if #warm.nodes == HOLDERS then return warm end
        if not warm.tokens[id] and still_cached(records.node(ctx, id), tonumber(mark)) then
          table.insert(warm.nodes, records.node(ctx, id))
          warm.tokens[id], warm.hashes[id] = lookup.tokens[i], lookup.hashes[i]
        end
      end
    end
  end
  return warm
end

local function with_holder(entry, node)
  local holders, own, present = {}, node.id .. ':' .. node.tokens_computed, false
  for id, mark in entry:gmatch('(%w+):(%d+)') do
    present = present or id == node.id
    holders[#holders + 1] = id == node.id and own or id .. ':' .. mark
  end
  if not present then holders[#holders + 1] = own end
  return table.concat(holders, ' ', math.max(1, #holders - HOLDERS + 1))
end

-- The node is about to compute the job's prompt, of which it has `cached` tokens.
function prefix_index.record(ctx, job, node, cached)
  local lookup, key = look_up(ctx, job), key_of(ctx, job, 'new')
  node.tokens_computed = (node.tokens_computed or 0) + math.max(1, job.prompt_tokens - cached)
  ctx.changed_nodes[node.id], ctx.prefix_lookups = true, {}
  local fields, rewritten = {}, {}
  for i, hash in ipairs(lookup.hashes) do
    local entry = lookup.entries[i]
    rewritten[entry] = rewritten[entry] or with_holder(entry, node)
    fields[2 * i - 1], fields[2 * i] = hash, rewritten[entry]
  end
  local added = ctx.call('HSET', key, unpack(fields))
  ctx.call('PEXPIRE', key, TTL)
  if added > 0 and ctx.call('HLEN', key) >= records.model(ctx, job.model).rules.prefix_index / 2 then
    ctx.call('UNLINK', key_of(ctx, job, 'old'))
    ctx.call('RENAME', key, key_of(ctx, job, 'old'))
  end
end

return prefix_index

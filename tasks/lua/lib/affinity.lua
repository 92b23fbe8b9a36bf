-- The prefix index of `cache_aware`: which nodes have lately computed which prompt prefixes.
-- A job's `prefix` is "hash:tokens" pairs, shortest first. The index maps a hash to "node:mark" pairs, oldest
-- holder first. A mark is the node's `fed`, the count of tokens it had computed, when it last saw the prefix.

local INDEX_TTL = 3600000
local HOLDERS = 6

-- There are two generations; when the new one is full, the old one is dropped.
local function look_up(job)
  if prefix_lookups[job.id] then return prefix_lookups[job.id] end
  local hashes, tokens = {}, {}
  for hash, size in job.prefix:gmatch('(%x+):(%d+)') do
    hashes[#hashes + 1], tokens[#tokens + 1] = hash, tonumber(size)
  end
  local entries = call('HMGET', P .. 'prefixes:new:' .. job.model, unpack(hashes))
  local older = call('HMGET', P .. 'prefixes:old:' .. job.model, unpack(hashes))
  for i = 1, #hashes do entries[i] = entries[i] or older[i] or '' end
  prefix_lookups[job.id] = {hashes = hashes, tokens = tokens, entries = entries}
  return prefix_lookups[job.id]
end

-- A node that has left, was flushed, or has since computed a whole cache of other prompts has lost it.
local function still_cached(node, mark)
  return node and not node.lost and mark > (node.flushed or -1)
    and (node.fed or 0) - mark < (node.spec.cache_tokens or math.huge)
end

-- The nodes that hold some of a job's prompt, longest match first; by node, how many tokens and which prefix.
local function warm_nodes(job)
  local found, cached, matched = {}, {}, {}
  local lookup = look_up(job)
  for i = #lookup.hashes, 1, -1 do
    if lookup.entries[i] ~= lookup.entries[i + 1] then
      for id, mark in lookup.entries[i]:gmatch('(%w+):(%d+)') do
        if #found == HOLDERS then return found, cached, matched end
        if not cached[id] and still_cached(get_node(id), tonumber(mark)) then
          found[#found + 1], cached[id], matched[id] = get_node(id), lookup.tokens[i], lookup.hashes[i]
        end
      end
    end
  end
  return found, cached, matched
end

local function with_holder(entry, node)
  local holders, own, present = {}, node.id .. ':' .. node.fed, false
  for id, mark in entry:gmatch('(%w+):(%d+)') do
    present = present or id == node.id
    holders[#holders + 1] = id == node.id and own or id .. ':' .. mark
  end
  if not present then holders[#holders + 1] = own end
  return table.concat(holders, ' ', max(1, #holders - HOLDERS + 1))
end

local function record_prefix(job, node, cached)
  local lookup, key = look_up(job), P .. 'prefixes:new:' .. job.model
  node.fed, changed_nodes[node.id] = (node.fed or 0) + max(1, job.prompt_tokens - cached), true
  local fields, rewritten = {}, {}
  for i, hash in ipairs(lookup.hashes) do
    local entry = lookup.entries[i]
    rewritten[entry] = rewritten[entry] or with_holder(entry, node)
    fields[2 * i - 1], fields[2 * i] = hash, rewritten[entry]
  end
  local added = call('HSET', key, unpack(fields))
  call('PEXPIRE', key, INDEX_TTL)
  if added > 0 and call('HLEN', key) >= get_model(job.model).rules.prefix_index / 2 then
    call('UNLINK', P .. 'prefixes:old:' .. job.model)
    call('RENAME', key, P .. 'prefixes:old:' .. job.model)
  end
  prefix_lookups = {}
end

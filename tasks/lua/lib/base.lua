-- What every script starts with. tasks/keys.py lists the keys; tasks/records.py describes the records.
-- argv: the key prefix, a nonce, the arguments as JSON, then any raw values. Times are Redis's, in ms.

local LAYOUT = '2'
local FIRST_RAW = 4
local call, min, max, floor, ceil = redis.call, math.min, math.max, math.floor, math.ceil

-- The library outlives a call, so a script's state is declared here, and `begin` starts it afresh.
local argv, P, nonce, args, now, ids_made, placements_left
-- Records are read once a script, changed in place and marked; `commit` writes the marked ones.
local jobs, nodes, models, changed_jobs, changed_nodes, changed_models, ended_jobs
-- Models that may have something to dispatch before the script ends, and nodes set aside for a large job.
local stirred, reserved
-- Statistics to add, and lines for each gateway, both written as the script ends.
local counts, frames
-- These only spare a script reading something twice.
local running_on, held_on, candidate_lists, prefix_lookups

local MOST_PLACED = 24

local function begin(given)
  argv, P, nonce, args = given, given[1], given[2], cjson.decode(given[3])
  local time = call('TIME')
  now, ids_made, placements_left = time[1] * 1000 + floor(time[2] / 1000), 0, MOST_PLACED
  math.randomseed(tonumber(nonce:sub(1, 7), 16))
  jobs, nodes, models, changed_jobs, changed_nodes, changed_models, ended_jobs = {}, {}, {}, {}, {}, {}, {}
  stirred, reserved, counts, frames = {}, {}, {}, {}
  running_on, held_on, candidate_lists, prefix_lookups = {}, {}, {}, {}
end

local function decoded(text)
  return text and cjson.decode(text)
end

local function get_job(id)
  if jobs[id] == nil then jobs[id] = decoded(call('GET', P .. 'job:' .. id)) end
  return jobs[id]
end

-- Decoding its job is much of what a token costs, so that is kept between calls, for as long as the text
-- in Redis is the same. Saving a job drops it; the bound is for jobs that vanish.
local MOST_PEEKED = 16384
local peeked, peeked_count = {}, 0

local function unpeek(id)
  if peeked[id] then peeked[id], peeked_count = nil, peeked_count - 1 end
end

-- The result must not be changed.
local function peek_job(id)
  if jobs[id] ~= nil then return jobs[id] end
  local text = call('GET', P .. 'job:' .. id)
  if not text then return nil end
  if not peeked[id] or peeked[id].text ~= text then
    unpeek(id)
    if peeked_count == MOST_PEEKED then peeked, peeked_count = {}, 0 end
    peeked[id], peeked_count = {text = text, job = cjson.decode(text)}, peeked_count + 1
  end
  return peeked[id].job
end

local function get_node(id)
  if nodes[id] == nil then nodes[id] = decoded(call('HGET', P .. 'nodes', id)) end
  return nodes[id]
end

local function get_model(id)
  if models[id] == nil then models[id] = decoded(call('HGET', P .. 'models', id)) end
  return models[id]
end

local function ensure_model(id)
  if not get_model(id) then
    models[id] = {id = id, created = now, slots = {}, endpoints = {}, policies = {}}
    changed_models[id] = true
  end
  return models[id]
end

local function count(name, by)
  counts[name] = (counts[name] or 0) + (by or 1)
end

local function next_seq()
  return call('INCR', P .. 'seq')
end

local function contains(list, value)
  for _, each in ipairs(list or {}) do
    if each == value then return true end
  end
  return false
end

-- cjson writes an empty list as {}, so a record holds nil in its place.
local function or_nil(list)
  return #list > 0 and list or nil
end

local function new_id()
  ids_made = ids_made + 1
  return redis.sha1hex(nonce .. now .. ids_made):sub(1, 24)
end

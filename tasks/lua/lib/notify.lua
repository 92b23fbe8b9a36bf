-- Telling others: Dramatiq messages to nodes, frames to gateways, and fleet events to people.

local FLEET_EVENTS = 1000
local QUEUE_BOUND, QUEUE_TTL = 10000, 600000

local function message(queue, actor, kwargs, id, options)
  return string.format(
    '{"queue_name":"%s","actor_name":"%s","args":[],"kwargs":%s,"options":%s,"message_id":"%s","message_timestamp":%.0f}',
    queue, actor, cjson.encode(kwargs), options, id, now)
end

-- A lost message is harmless: heartbeats recover assignments and cancellations.
local function tell(node_id, actor, kwargs)
  local queue = P .. 'queue:' .. node_id
  kwargs.node = node_id
  local length = call('RPUSH', queue, message('nodes', actor, kwargs, new_id(), '{}'))
  if length == 1 then call('PEXPIRE', queue, QUEUE_TTL) end
  if length > QUEUE_BOUND then call('LPOP', queue) end
end

-- Enqueues as Dramatiq's own RedisBroker does, so that a chore is owed exactly when the state changes.
local function chore(actor, kwargs)
  local id, queue = new_id(), P .. 'dramatiq:chores'
  call('HSET', queue .. '.msgs', id, message('chores', actor, kwargs, id, '{"redis_message_id":"' .. id .. '"}'))
  call('RPUSH', queue, id)
end

-- tasks/eventlog.py reads the frames.
local function frame(job, offset, size, text)
  for _, gateway in ipairs(job.watchers or {}) do
    local lines = frames[gateway] or {}
    frames[gateway] = lines
    lines[#lines + 1] = job.id .. ' ' .. offset .. ' ' .. size
    lines[#lines + 1] = text
  end
end

-- What pcall caught: Lua's own errors are text, and those of Redis are tables.
local function error_text(problem)
  return tostring(type(problem) == 'table' and problem.err or problem)
end

local function fleet_event(kind, subject, text)
  call('LPUSH', P .. 'events', cjson.encode({at = now, kind = kind, subject = subject, text = text}))
  call('LTRIM', P .. 'events', 0, FLEET_EVENTS - 1)
end

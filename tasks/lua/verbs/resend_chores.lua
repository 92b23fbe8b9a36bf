-- Queues the webhooks that are due, and the chores that a process took and never finished.
-- Dramatiq's own rescue runs by chance, goes by each machine's clock, and scans every key.
-- args: patience
-- result: how many chores were taken back

local messages = require 'messages'

local BACKLOG = 500

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local queue, consumers = prefix .. 'dramatiq:chores', prefix .. 'dramatiq:__heartbeats__'
  local taken = prefix .. 'chores:taken'

  local since, rescued = {}, 0
  for _, consumer in ipairs(call('ZRANGE', consumers, 0, -1)) do
    local unacknowledged = prefix .. 'dramatiq:__acks__.' .. consumer .. '.chores'
    for _, id in ipairs(call('SMEMBERS', unacknowledged)) do
      local first_seen = tonumber(call('HGET', taken, id)) or now
      if now - first_seen < args.patience then
        since[id] = first_seen
      else
        call('SREM', unacknowledged, id)
        call('LPUSH', queue, id)
        rescued = rescued + 1
      end
    end
    -- One that lives lists itself again with its next command.
    if call('EXISTS', unacknowledged) == 0 then call('ZREM', consumers, consumer) end
  end
  call('DEL', taken)
  for id, at in pairs(since) do call('HSET', taken, id, at) end

  if call('LLEN', queue) < BACKLOG then
    for _, subject in ipairs(call('ZRANGE', prefix .. 'webhooks:due', '-inf', now, 'BYSCORE', 'LIMIT', 0, 100)) do
      call('ZADD', prefix .. 'webhooks:due', now + args.patience, subject)
      messages.add_chore(ctx, 'redeliver_webhook', {subject = subject})
    end
  end
  return rescued
end

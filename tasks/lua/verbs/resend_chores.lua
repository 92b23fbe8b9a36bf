-- Queues again the Dramatiq messages that a silent process holds, those that wait for a retry included.
-- Dramatiq's own rescue runs by chance, goes by each machine's clock, and scans every key.
-- args: patience (how long a process may be silent)
-- result: how many messages were taken back

local messages = require 'messages'

local MOST = 500

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local heartbeats, heard = prefix .. 'dramatiq:__heartbeats__', prefix .. 'chores:heard'

  local beats, rescued = call('ZRANGE', heartbeats, 0, -1, 'WITHSCORES'), 0
  for at = 1, #beats, 2 do
    -- A heartbeat is by its own machine's clock, so all that counts is whether it changes.
    local process, beat = beats[at], beats[at + 1]
    local last, since = (call('HGET', heard, process) or ''):match('(%S+) (%S+)')
    if beat ~= last then
      call('HSET', heard, process, string.format('%s %.0f', beat, now))
    elseif now - tonumber(since) >= args.patience then
      local before = rescued
      for _, queue in ipairs({'chores', 'chores.DQ'}) do
        for _, id in ipairs(call('SPOP', prefix .. 'dramatiq:__acks__.' .. process .. '.' .. queue, MOST)) do
          call('LPUSH', prefix .. 'dramatiq:' .. queue, id)
          rescued = rescued + 1
        end
      end
      if rescued == before then
        call('ZREM', heartbeats, process)
        call('HDEL', heard, process)
      end
    end
  end

  -- inferq 0.1.0 kept a schedule of its own, and its pending events have no message.
  local pending = call('ZPOPMIN', prefix .. 'webhooks:due', MOST)
  for at = 1, #pending, 2 do messages.add_chore(ctx, 'redeliver_webhook', {subject = pending[at]}) end
  return rescued
end

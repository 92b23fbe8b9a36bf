-- Begins a delivery of a job's or a batch's event, if one is due. app/webhooks lists the keys.
-- args: subject, event? (recorded if there is none), patience (after which the delivery counts as lost),
--       threads (deliveries that a clock makes at once)
-- result: the event; or the milliseconds after which to ask again; or null if nothing is left to deliver

local records = require 'records'
local webhooks = require 'webhooks'

-- A delivery that ends calls up the next that waits, so this is only for a call that was lost.
-- It grows with their number, so that their asking never crowds other events out.
local PUT_OFF, PUT_OFF_EACH = 5000, 20

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local event = records.decode(call('GET', prefix .. 'webhook:' .. args.subject)) or args.event
  if not event or (event.status or 'pending') ~= 'pending' then return nil end
  if now < (event.due or 0) and not event.put_off then return event.due - now end

  local function is_full(group)
    local sending = prefix .. 'webhooks:sending:' .. group.name
    call('ZREMRANGEBYSCORE', sending, '-inf', now)
    local slow = call('EXISTS', prefix .. 'webhooks:slow:' .. group.name) == 1
    return call('ZCARD', sending) >= math.ceil(args.threads * (slow and group.slow_share or group.share))
  end

  local groups = webhooks.groups(event)
  for _, group in ipairs(groups) do
    if is_full(group) then
      local waiting = prefix .. 'webhooks:waiting:' .. group.name
      call('ZADD', waiting, 'NX', now, args.subject)
      local wait = PUT_OFF + PUT_OFF_EACH * call('ZCARD', waiting)
      call('PEXPIRE', waiting, wait + args.patience)
      event.due, event.put_off = now + wait, true
      webhooks.save_pending(ctx, args.subject, event)
      return wait
    end
  end

  event.tries, event.due, event.put_off = (event.tries or 0) + 1, now + args.patience, nil
  for _, group in ipairs(groups) do
    call('ZREM', prefix .. 'webhooks:waiting:' .. group.name, args.subject)
    call('ZADD', prefix .. 'webhooks:sending:' .. group.name, event.due, args.subject)
    call('PEXPIRE', prefix .. 'webhooks:sending:' .. group.name, args.patience)
  end
  webhooks.save_pending(ctx, args.subject, event)
  return event
end

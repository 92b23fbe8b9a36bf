-- Begins a delivery of a job's or a batch's event, if one is due. app/webhooks lists the keys.
-- args: subject, event? (recorded if there is none), patience (after which the delivery counts as lost),
--       most_slow (deliveries at once for a key whose receiver is slow)
-- result: the event, or null

local PUT_OFF = 5000
local key = P .. 'webhook:' .. args.subject
local event = decoded(call('GET', key)) or args.event
if not event or (event.status or 'pending') ~= 'pending' then
  call('ZREM', P .. 'webhooks:due', args.subject)
  return nil
end
if now < (event.due or 0) then return nil end

local sending = P .. 'webhooks:sending:' .. event.owner
call('ZREMRANGEBYSCORE', sending, '-inf', now)
local put_off = call('EXISTS', P .. 'webhooks:slow:' .. event.owner) == 1 and call('ZCARD', sending) >= args.most_slow
if put_off then
  event.due = now + PUT_OFF
else
  event.tries, event.due = (event.tries or 0) + 1, now + args.patience
  call('ZADD', sending, event.due, args.subject)
  call('PEXPIRE', sending, args.patience)
end
call('SET', key, cjson.encode(event), 'PXAT', event.due + max(event.keep, DAY))
call('ZADD', P .. 'webhooks:due', event.due, args.subject)
return not put_off and event or nil

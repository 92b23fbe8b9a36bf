-- Begins a delivery of a job's or a batch's event, if one is due. app/webhooks lists the keys.
-- args: subject, event? (recorded if there is none), patience (after which the delivery counts as lost)
-- result: the event, or null

local key = P .. 'webhook:' .. args.subject
local event = decoded(call('GET', key)) or args.event
if not event or (event.status or 'pending') ~= 'pending' then
  call('ZREM', P .. 'webhooks:due', args.subject)
  return nil
end
if now < (event.due or 0) then return nil end
event.tries, event.due = (event.tries or 0) + 1, now + args.patience
call('SET', key, cjson.encode(event), 'PXAT', event.due + max(event.keep, DAY))
call('ZADD', P .. 'webhooks:due', event.due, args.subject)
return event

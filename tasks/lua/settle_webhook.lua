-- Records how a delivery went, and when the next is due.
-- args: subject, tries (the delivery's number), status, wait, took, status_code?, error?
-- result: null

local SLOW, SLOW_FOR = 2000, 60000
local key = P .. 'webhook:' .. args.subject
local event = decoded(call('GET', key))
if not event or event.tries ~= args.tries or event.settled == args.tries then return nil end
for _, group in ipairs(webhooks.groups(event)) do
  call('ZREM', P .. 'webhooks:sending:' .. group.name, args.subject)
  if args.took >= SLOW then call('SET', P .. 'webhooks:slow:' .. group.name, 1, 'PX', SLOW_FOR) end
  local next_subject = call('ZPOPMIN', P .. 'webhooks:waiting:' .. group.name)[1]
  if next_subject then chore('redeliver_webhook', {subject = next_subject}) end
end
event.deliveries = event.deliveries or {}
table.insert(event.deliveries, {at = now - args.took, took = args.took, status_code = args.status_code, error = args.error})
event.status, event.settled, event.due = args.status, args.tries, now + args.wait
if event.status == 'pending' then
  webhooks.save_pending(args.subject, event)
else
  event.url, event.body = '', ''
  call('SET', key, cjson.encode(event), 'PX', event.keep)
  call('ZREM', P .. 'webhooks:due', args.subject)
end

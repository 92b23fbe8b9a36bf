-- Records how a delivery went, and when the next is due.
-- args: subject, tries (the delivery's number), status, wait, took, status_code?, error?
-- result: null

local messages = require 'messages'
local records = require 'records'
local webhooks = require 'webhooks'

local SLOW, SLOW_FOR = 2000, 60000

return function(ctx, args)
  local call, prefix, now = ctx.call, ctx.prefix, ctx.now
  local key = prefix .. 'webhook:' .. args.subject
  local event = records.decode(call('GET', key))
  if not event or event.tries ~= args.tries or event.settled == args.tries then return nil end
  for _, group in ipairs(webhooks.groups(event)) do
    call('ZREM', prefix .. 'webhooks:sending:' .. group.name, args.subject)
    if args.took >= SLOW then call('SET', prefix .. 'webhooks:slow:' .. group.name, 1, 'PX', SLOW_FOR) end
    local next_subject = call('ZPOPMIN', prefix .. 'webhooks:waiting:' .. group.name)[1]
    if next_subject then messages.add_chore(ctx, 'call_up_webhook', {subject = next_subject}) end
  end
  event.deliveries = event.deliveries or {}
  local delivery = {at = now - args.took, took = args.took, status_code = args.status_code, error = args.error}
  table.insert(event.deliveries, delivery)
  event.status, event.settled, event.due = args.status, args.tries, now + args.wait
  if event.status == 'pending' then
    webhooks.save_pending(ctx, args.subject, event)
  else
    event.url, event.body = '', ''
    call('SET', key, cjson.encode(event), 'PX', event.keep)
  end
end

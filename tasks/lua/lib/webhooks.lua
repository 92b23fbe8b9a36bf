-- Keeps a receiver that hangs from taking every thread. A delivery needs a place in three groups of its key's:
-- those to its URL (less the query), those to its host, and all. app/webhooks lists the keys.

local constants = require 'constants'

local webhooks = {}

-- `share` of the threads may deliver for a group, and `slow_share` after one of its deliveries was slow.
function webhooks.groups(event)
  local host, path = event.url:match('^%a+://([^/?#]*)([^?#]*)')
  local function name(text) return event.owner .. ':' .. redis.sha1hex(text):sub(1, 16) end
  return {
    {name = name(host:lower() .. path .. '?'), share = 1 / 2, slow_share = 1 / 8},
    {name = name(host:lower()), share = 5 / 8, slow_share = 1 / 4},
    {name = event.owner, share = 3 / 4, slow_share = 3 / 4},
  }
end

function webhooks.save_pending(ctx, subject, event)
  local expiry = event.due + math.max(event.keep, constants.DAY)
  ctx.call('SET', ctx.prefix .. 'webhook:' .. subject, cjson.encode(event), 'PXAT', expiry)
end

return webhooks

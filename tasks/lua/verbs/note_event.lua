-- Adds a fleet event.
-- args: kind, subject, text
-- result: null

local messages = require 'messages'

return function(ctx, args)
  messages.fleet_event(ctx, args.kind, args.subject, args.text)
end

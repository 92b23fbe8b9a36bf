-- Puts a message on the queue of each node that exists.
-- args: nodes, actor, kwargs
-- result: null

local messages = require 'messages'
local records = require 'records'

return function(ctx, args)
  for _, id in ipairs(args.nodes) do
    if records.node(ctx, id) then messages.send_to_node(ctx, id, args.actor, args.kwargs) end
  end
end

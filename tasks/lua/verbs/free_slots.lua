-- How many more jobs each node would be given now.
-- args: nodes
-- result: a number for each

local load = require 'nodes.load'
local records = require 'records'

return function(ctx, args)
  local free = {}
  for i, id in ipairs(args.nodes) do
    local node = records.node(ctx, id)
    local open = node and load.has_room(ctx, node) and not load.is_resting(ctx, node)
    free[i] = open and load.limit(node) - load.running(ctx, node) or 0
  end
  return free
end

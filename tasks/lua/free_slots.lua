-- How many more jobs each node would be given now.
-- args: nodes
-- result: a number for each

local free = {}
for i, id in ipairs(args.nodes) do
  local node = get_node(id)
  free[i] = node and has_room(node) and not resting(node) and limit_of(node) - running(node) or 0
end
return free

-- Puts a message on the queue of each node that exists.
-- args: nodes, actor, kwargs
-- result: null

for _, id in ipairs(args.nodes) do
  if get_node(id) then tell(id, args.actor, args.kwargs) end
end

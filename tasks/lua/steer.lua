-- An operator's change to a node.
-- args: node, and any of paused, drain, flushed
-- result: whether the node exists

local node = get_node(args.node)
if not node then return false end
if args.paused ~= nil and args.paused ~= (node.paused or false) then
  node.paused = args.paused or nil
  fleet_event(args.paused and 'paused' or 'resumed', node.spec.name, args.paused and 'it was paused' or 'it was resumed')
end
if args.drain and not node.drain then
  node.drain, node.draining = true, true
  fleet_event('draining', node.spec.name, 'it was asked to drain')
end
if args.flushed then node.flushed = node.fed end
update_node(node)
return true

-- A node leaves on purpose. Any jobs that it still holds go back to their queues, blameless.
-- args: node
-- result: whether it is gone; if not, call again

missing.remove(args.node)
local node = get_node(args.node)
if not node then return true end
node.draining = true
update_node(node)
vacate(node, 'drained', 'the node left', SWEEP_SIZE)
if running(node) > 0 then return false end
fleet_event('left', node.spec.name, 'it left')
forget_node(node)
return true

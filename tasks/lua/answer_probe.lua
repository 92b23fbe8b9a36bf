-- A node's answer to a health probe. A late one is ignored.
-- args: node, probe, failure?
-- result: null

local node = get_node(args.node)
if node and node.probe and node.probe.id == args.probe then judge_probe(node, not args.failure, args.failure) end

-- A node's answer to a health probe. A late one is ignored.
-- args: node, probe, failure?
-- result: null

local dispatch = require 'dispatch'
local membership = require 'nodes.membership'
local records = require 'records'

return dispatch.after(function(ctx, args)
  local node = records.node(ctx, args.node)
  if node and node.probe and node.probe.id == args.probe then membership.settle_probe(ctx, node, args.failure) end
end)

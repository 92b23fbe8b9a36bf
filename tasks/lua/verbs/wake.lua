-- Dispatches a model: a hold has run out, or the last pass stopped at its bound.
-- args: model
-- result: null

local dispatch = require 'dispatch'

return dispatch.after(function(ctx, args)
  ctx.to_dispatch[args.model] = true
end)

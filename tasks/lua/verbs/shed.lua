-- Redis is nearly full, so what is held is checked, and the oldest summaries give way to new work.
-- args: summaries (whether any are to go)
-- result: whether any went

local history = require 'queue.history'
local holdings = require 'queue.holdings'

local FEWEST, AT_A_TIME = 100, 64

return function(ctx, args)
  holdings.mend(ctx)
  local shed = false
  for _, name in ipairs(args.summaries and {'recent', 'slow', 'failed', 'batch'} or {}) do
    local key = ctx.prefix .. 'history:' .. name
    for _ = 1, math.min(ctx.call('LLEN', key) - FEWEST, AT_A_TIME) do
      history.drop_oldest(ctx, key)
      shed = true
    end
  end
  return shed
end

-- Redis is nearly full, so what is held is checked, and the oldest summaries give way to new work.
-- args: summaries (whether any are to go)
-- result: whether any went

local FEWEST, AT_A_TIME = 100, 64

Holdings.mend()
if not args.summaries then return false end
local shed = false
for _, name in ipairs({'recent', 'slow', 'failed', 'batch'}) do
  local key = P .. 'history:' .. name
  for _ = 1, min(call('LLEN', key) - FEWEST, AT_A_TIME) do
    History.drop_oldest(key)
    shed = true
  end
end
return shed

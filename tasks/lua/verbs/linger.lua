-- A client is still reading an ended job's answer, so its text stays a while longer.
-- args: job
-- result: null

local history = require 'queue.history'
local records = require 'records'

return function(ctx, args)
  local job = records.job(ctx, args.job)
  if job then history.linger(ctx, job) end
end

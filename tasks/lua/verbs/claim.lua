-- A node takes up its leg of an attempt. Claiming again is harmless.
-- args: job, token, node
-- result: the job, or null if the attempt is over

local slots = require 'attempts.slots'

return function(ctx, args)
  local job = slots.current_job(ctx, args)
  if job then slots.claim(ctx, job, args.node) end
  return job
end

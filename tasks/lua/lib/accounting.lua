-- A key's usage by day, and a model's running totals. A job counts once, when it ends.

local DAY = 86400000
local USAGE_DAYS = 400
-- The same as FIRST_TOKEN_BOUNDS in tasks/stats.py.
local FIRST_TOKEN_BOUNDS = {5, 10, 25, 50, 100, 250, 500, 1000, 2000, 5000, 10000, 30000, 60000, 300000}

local function add_total(job, name, amount)
  if amount ~= 0 then call('HINCRBY', P .. 'totals:' .. job.model, name, amount) end
end

local function account_times(job)
  add_total(job, 'timed', 1)
  add_total(job, 'queue_ms', job.waited)
  add_total(job, 'prefill_ms', job.prefill_time)
  add_total(job, 'decode_ms', now - job.first_token)
  -- A batch job waits by design, and would drown what people feel.
  if job.priority == 'batch' then return end
  local took, bound = job.first_token - job.created, 'inf'
  for _, each in ipairs(FIRST_TOKEN_BOUNDS) do
    if took <= each then bound = each break end
  end
  add_total(job, 'first_token:' .. bound, 1)
  add_total(job, 'first_token_ms', took)
end

local function account_end(job)
  local usage = job.usage or {}
  local prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
  limits.settle(job, prompt + completion)
  add_total(job, job.status, 1)
  local status = job.status == 'failed' and job.error and job.error.status or 0
  if job.bad_request or (status >= 400 and status < 500 and status ~= 429) then add_total(job, 'rejected', 1) end
  add_total(job, 'prompt_tokens', prompt)
  add_total(job, 'completion_tokens', completion)
  add_total(job, 'cached_tokens', usage.cached_tokens or 0)
  if job.status == 'completed' and job.first_token then account_times(job) end

  local day, whose = P .. 'usage:' .. floor(now / DAY), ':' .. job.owner .. ':' .. job.model
  if call('HINCRBY', day, 'requests' .. whose, 1) == 1 then call('PEXPIRE', day, USAGE_DAYS * DAY) end
  call('HINCRBY', day, 'prompt_tokens' .. whose, prompt)
  call('HINCRBY', day, 'completion_tokens' .. whose, completion)
end

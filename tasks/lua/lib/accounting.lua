-- A key's limits, its usage by day, and a model's running totals. A job counts once, when it ends.

local MINUTE, DAY = 60000, 86400000
local USAGE_DAYS = 400
-- The same as FIRST_TOKEN_BOUNDS in tasks/stats.py.
local FIRST_TOKEN_BOUNDS = {5, 10, 25, 50, 100, 250, 500, 1000, 2000, 5000, 10000, 30000, 60000, 300000}

-- A bucket holds a minute's allowance and refills evenly. Its key keeps what is spent, and when that was.
local function spent(owner, unit, rate)
  local state = call('GET', P .. 'rate:' .. unit .. ':' .. owner)
  if not state then return 0 end
  local amount, at = state:match('(%S+) (%S+)')
  return max(0, amount - (now - at) * rate / MINUTE)
end

local function spend(owner, unit, rate, amount)
  local total = max(0, spent(owner, unit, rate) + amount)
  call('SET', P .. 'rate:' .. unit .. ':' .. owner, total .. ' ' .. now, 'PX', ceil(total * MINUTE / rate) + 1)
end

-- The limit that a new job would break and the ms until it would not, or nothing.
local function broken_limit(job)
  local limits = job.limits or {}
  if limits.concurrency and call('SCARD', P .. 'open:' .. job.owner) >= limits.concurrency then
    return 'concurrency', 1000
  end
  for _, unit in ipairs({'requests', 'tokens'}) do
    local rate = limits[unit]
    local over = rate and spent(job.owner, unit, rate) + 1 - rate
    if over and over > 0 then return unit, ceil(over * MINUTE / rate) end
  end
end

local function add_total(job, name, amount)
  if amount ~= 0 then call('HINCRBY', P .. 'totals:' .. job.model, name, amount) end
end

local function account_arrival(job)
  local limits = job.limits or {}
  if limits.concurrency then call('SADD', P .. 'open:' .. job.owner, job.id) end
  if limits.requests then spend(job.owner, 'requests', limits.requests, 1) end
  if limits.tokens then
    job.charged = job.prompt_tokens
    spend(job.owner, 'tokens', limits.tokens, job.charged)
  end
  add_total(job, 'arrivals', 1)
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
  local usage, limits = job.usage or {}, job.limits or {}
  local prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
  if limits.concurrency then call('SREM', P .. 'open:' .. job.owner, job.id) end
  if limits.tokens then spend(job.owner, 'tokens', limits.tokens, prompt + completion - job.charged) end
  add_total(job, job.status, 1)
  add_total(job, 'prompt_tokens', prompt)
  add_total(job, 'completion_tokens', completion)
  add_total(job, 'cached_tokens', usage.cached_tokens or 0)
  if job.status == 'completed' and job.first_token then account_times(job) end

  local day, whose = P .. 'usage:' .. floor(now / DAY), ':' .. job.owner .. ':' .. job.model
  if call('HINCRBY', day, 'requests' .. whose, 1) == 1 then call('PEXPIRE', day, USAGE_DAYS * DAY) end
  call('HINCRBY', day, 'prompt_tokens' .. whose, prompt)
  call('HINCRBY', day, 'completion_tokens' .. whose, completion)
end

-- A key's limits. Its batches and its other requests share one allowance, and the batches give way.

local limits = {}
do
  local MINUTE = 60000

  -- A bucket holds a minute's allowance and refills evenly. Its key keeps what is spent, and when that was.
  -- Each unit has two: one for all of the key's jobs, and one ('own_') for those outside batches.
  local function spent(owner, bucket, rate)
    local state = call('GET', P .. 'rate:' .. bucket .. ':' .. owner)
    if not state then return 0 end
    local amount, at = state:match('(%S+) (%S+)')
    return max(0, amount - (now - at) * rate / MINUTE)
  end

  local function spend(job, unit, amount)
    local rate = job.limits[unit]
    for _, bucket in ipairs(job.kind == 'batch' and {unit} or {unit, 'own_' .. unit}) do
      local total = max(0, spent(job.owner, bucket, rate) + amount)
      call('SET', P .. 'rate:' .. bucket .. ':' .. job.owner, total .. ' ' .. now, 'PX', ceil(total * MINUTE / rate) + 1)
    end
  end

  -- Batches leave half of the allowance free, and what they overdraw is never held against other requests.
  local function excess(job, unit, rate)
    local all, half = spent(job.owner, unit, rate), floor(rate / 2)
    if job.kind == 'batch' then return all + 1 - max(half, 1) end
    return min(all, spent(job.owner, 'own_' .. unit, rate) + half) + 1 - rate
  end

  local function concurrency_of(job)
    return job.limits and job.limits.concurrency
  end

  -- A batch's line counts while it runs, and any other job from its arrival to its end.
  local function in_progress(owner)
    return call('SCARD', P .. 'open:' .. owner) + call('ZCARD', P .. 'open_lines:' .. owner)
  end

  -- The limit that a new job would break and the ms until it would not, or nothing.
  function limits.broken(job)
    if not job.limits then return end
    local most = job.kind ~= 'batch' and concurrency_of(job)
    if most and call('SCARD', P .. 'open:' .. job.owner) >= most then return 'concurrency', 1000 end
    for _, unit in ipairs({'requests', 'tokens'}) do
      local rate = job.limits[unit]
      local over = rate and excess(job, unit, rate)
      if over and over > 0 then return unit, ceil(over * MINUTE / rate) end
    end
  end

  -- Returns the id of a running line of the key's batches, if one must give way to the job.
  function limits.arrive(job)
    if not job.limits then return end
    if job.limits.requests then spend(job, 'requests', 1) end
    if job.limits.tokens then
      -- Many lines start before any answer is known, so the longest that each may be is set aside.
      local answer = job.kind == 'batch' and min(job.max_tokens or 0, job.limits.tokens) or 0
      job.charged = job.prompt_tokens + answer
      spend(job, 'tokens', job.charged)
    end
    if job.kind == 'batch' or not concurrency_of(job) then return end
    call('SADD', P .. 'open:' .. job.owner, job.id)
    return in_progress(job.owner) > concurrency_of(job) and call('ZRANGE', P .. 'open_lines:' .. job.owner, -1, -1)[1]
  end

  function limits.holds_back(job)
    return job.kind == 'batch' and concurrency_of(job) and in_progress(job.owner) >= concurrency_of(job)
  end

  function limits.set_running(job, running_now)
    if job.kind ~= 'batch' or not concurrency_of(job) then return end
    local key = P .. 'open_lines:' .. job.owner
    if running_now then call('ZADD', key, now, job.id) else call('ZREM', key, job.id) end
  end

  function limits.settle(job, tokens)
    if concurrency_of(job) then call('SREM', P .. 'open:' .. job.owner, job.id) end
    if job.limits and job.limits.tokens then spend(job, 'tokens', tokens - job.charged) end
  end
end

-- How much of Redis's memory each key's jobs hold, for tasks/budget.py. A job without `body_bytes` is not counted.

local Holdings = {}
do
  -- Text that expires at about the same time is counted in one hash, which expires with it.
  local STEPS_A_RETENTION = 16

  local function holder(job)
    return job.kind .. ':' .. job.owner
  end

  local function add_open(field, bytes)
    if call('HINCRBY', P .. 'held', field, bytes) <= 0 then call('HDEL', P .. 'held', field) end
  end

  -- As a job arrives: its body, and room for its answer.
  function Holdings.open(job)
    if not job.reserved then return end
    add_open(holder(job), job.body_bytes + job.reserved)
    add_open('reserved', job.reserved)
  end

  -- Now and then while it runs, with what its log takes so far.
  function Holdings.grow(job, log_bytes)
    if not job.reserved then return end
    local bytes = log_bytes + Text.answer_bytes(job)
    add_open(holder(job), bytes - (job.grown or 0))
    job.grown, changed_jobs[job.id] = bytes, true
  end

  function Holdings.close(job)
    if not job.reserved then return end
    add_open(holder(job), -job.body_bytes - job.reserved - (job.grown or 0))
    add_open('reserved', -job.reserved)
    job.reserved, job.grown = nil, nil
  end

  -- Counts an ended job's text until `text_until`, or with a `sign` of -1 takes that back.
  function Holdings.keep(job, sign)
    if not job.body_bytes then return end
    local step = 2 ^ ceil(math.log(job.keep / STEPS_A_RETENTION) / math.log(2))
    local ends = ceil(job.text_until / step) * step
    local key, bytes = string.format('%skept:%.0f', P, ends), sign * (job.body_bytes + Text.answer_bytes(job))
    if call('HINCRBY', key, holder(job), bytes) ~= bytes then return end
    call('PEXPIRE', key, ends - now)
    call('ZREMRANGEBYSCORE', P .. 'kept', '-inf', now)
    call('ZADD', P .. 'kept', ends, key)
    call('PEXPIRE', P .. 'kept', max(ends - now, call('PTTL', P .. 'kept')))
  end

  -- A job whose record was lost is never closed. With no job left, nothing can be held.
  function Holdings.mend()
    local stats = call('HMGET', P .. 'stats', 'waiters', 'acquires', 'releases')
    if tonumber(stats[1] or 0) == 0 and stats[2] == stats[3] then call('DEL', P .. 'held') end
  end
end

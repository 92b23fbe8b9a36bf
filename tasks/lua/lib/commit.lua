-- What every script ends with: dispatch, then write the changed records, the counts and the frames.

local function due_at(job)
  if job.ended then return holds_text(job) and job.text_until or job.forget_at end
  local next_step = job.attempt and (job.attempt.claim_by or now + DAY) or min(job.wait_until, job.parked or math.huge)
  return min(deadline_of(job), next_step, job.check_at or math.huge)
end

local function save_job(job)
  local text = cjson.encode(job)
  unpeek(job.id)
  if job.ended then
    -- The sweep also clears the indexes; the expiry is for a cluster that no longer runs.
    call('SET', P .. 'job:' .. job.id, text, 'PXAT', job.forget_at + DAY)
  else
    call('SET', P .. 'job:' .. job.id, text)
  end
  call('ZADD', P .. 'due', due_at(job), job.id)
  if ended_jobs[job.id] then frame(job, job.length, -1, text) end
end

local function save_counts()
  for name, by in pairs(counts) do
    local total = by ~= 0 and call('HINCRBY', P .. 'stats', name, by)
    if name == 'waiters' and by > 0 and total > tonumber(call('HGET', P .. 'stats', 'most_waiters') or 0) then
      call('HSET', P .. 'stats', 'most_waiters', total)
    end
  end
end

local function commit(result, raw)
  dispatch_stirred()
  for id in pairs(changed_jobs) do save_job(jobs[id]) end
  for id in pairs(changed_nodes) do call('HSET', P .. 'nodes', id, cjson.encode(nodes[id])) end
  for id in pairs(changed_models) do call('HSET', P .. 'models', id, cjson.encode(models[id])) end
  save_counts()
  for gateway, lines in pairs(frames) do call('PUBLISH', P .. 'gateway:' .. gateway, table.concat(lines, '\n')) end
  if result == nil then result = cjson.null end
  return {cjson.encode(result), raw}
end

local function run_script(main, given)
  begin(given)
  local layout = call('GET', P .. 'layout')
  -- Data of layout 1 is valid as it stands, but its processes would misread what is written from here on.
  if not layout or layout == '1' then
    call('SET', P .. 'layout', LAYOUT)
  elseif layout ~= LAYOUT then
    return redis.error_reply('LAYOUT ' .. layout)
  end
  return commit(main())
end

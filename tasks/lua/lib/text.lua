-- The keys that hold a job's text: its body, its log, and the pieces of its large entries.

local Text = {}
do
  -- The same as PIECE in tasks/pieces.py.
  local PIECE = 65500
  -- Pieces always have an expiry, so that a late write cannot leave them behind. This one outlasts any job.
  local WHILE_RUNNING = 400 * 86400000
  -- A shorter log is not worth packing. A plain request's soon goes anyway, and a batch line's at once.
  local PACKED_FROM = {job = 2048, request = 65536}
  local LONGEST_WAIT_TO_PACK = 86400000

  local function answer_keys(job)
    local keys = {P .. (job.packed and 'packed:' or 'log:') .. job.id}
    for token in pairs(job.pieces or {}) do keys[#keys + 1] = P .. 'pieces:' .. job.id .. ':' .. token end
    return keys
  end

  -- Makes the current attempt's pieces the job's. False if Redis has fewer than `count` of them.
  function Text.adopt_pieces(job, count)
    local key = P .. 'pieces:' .. job.id .. ':' .. job.attempt.token
    if call('HLEN', key) < count then return false end
    call('PEXPIRE', key, WHILE_RUNNING)
    job.pieces = job.pieces or {}
    job.pieces[job.attempt.token], changed_jobs[job.id] = count, true
    return true
  end

  function Text.drop_answer(job)
    call('UNLINK', unpack(answer_keys(job)))
    job.pieces = nil
  end

  function Text.drop(job)
    call('UNLINK', P .. 'body:' .. job.id, unpack(answer_keys(job)))
  end

  function Text.expire(job)
    call('PEXPIRE', P .. 'body:' .. job.id, job.text_until - now)
    for _, key in ipairs(answer_keys(job)) do call('PEXPIRE', key, job.text_until - now) end
  end

  -- As a job ends. The log's size is judged by its middle entry, until packing tells the true one.
  function Text.close(job)
    if job.length == 0 then return end
    job.log_bytes = job.length * #(call('LINDEX', P .. 'log:' .. job.id, floor(job.length / 2)) or '')
    if job.length > 1 and job.log_bytes >= (PACKED_FROM[job.kind] or math.huge) then
      call('ZADD', P .. 'unpacked', now, job.id)
      call('PEXPIRE', P .. 'unpacked', LONGEST_WAIT_TO_PACK)
    end
  end

  function Text.answer_bytes(job)
    local bytes = job.log_bytes or 0
    for _, count in pairs(job.pieces or {}) do bytes = bytes + count * PIECE end
    return bytes
  end
end

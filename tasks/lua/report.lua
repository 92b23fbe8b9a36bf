-- One flush of a worker: log entries for many attempts, and the ends of some.
-- args: reports, each {job, token, node, offset, count, first_ago?, prompt_tokens?, fragile?, restarted?, pieces?, ending?}
-- raw: the entries of all reports, in order
-- result: for each report the log's length, from which the worker goes on; -1 if the attempt is over;
--   -2 if Redis lacks some of its pieces

-- Beyond this a gateway is only told to read, so that its subscription never backs up.
local LARGEST_FRAME = 65536

-- A running log is counted against its key again after so many entries, and after each long one.
local COUNTED_EVERY, LONG_ENTRY = 1024, 4096

local function is_counted(report, first)
  return report.count > 0
    and (report.offset % COUNTED_EVERY + report.count >= COUNTED_EVERY or #argv[first] > LONG_ENTRY or report.pieces)
end

local function append(job, report, first)
  local key, last, size = P .. 'log:' .. job.id, first + report.count - 1, 0
  for from = first, last, 1000 do call('RPUSH', key, unpack(argv, from, min(from + 999, last))) end
  if not job.watchers then return end
  for i = first, last do size = size + #argv[i] end
  if size > LARGEST_FRAME then
    frame(job, report.offset + report.count, 0)
  else
    frame(job, report.offset, report.count, table.concat(argv, '\n', first, last))
  end
end

local function note_progress(job, report)
  local attempt = job.attempt
  if report.first_ago and not attempt.first_token then
    attempt.first_token, changed_jobs[job.id] = max(attempt.started, now - report.first_ago), true
    if not job.first_token then
      job.first_token, job.prefill_time = attempt.first_token, attempt.first_token - attempt.started
    end
  end
  if report.fragile ~= job.fragile then job.fragile, changed_jobs[job.id] = report.fragile, true end
  correct_prompt(job, report.prompt_tokens)
end

-- Most reports only add to the log of a job whose record already says all that they do.
local function unchanged_job(report, first)
  local job = not report.ending and report.offset > 0 and not is_counted(report, first) and peek_job(report.job)
  local attempt = job and job.attempt
  return attempt and attempt.token == report.token and attempt.node == report.node and attempt.first_token
    and not attempt.claim_by and (attempt.restarted or not report.restarted) and report.fragile == job.fragile
    and (report.prompt_tokens or job.prompt_tokens) == job.prompt_tokens and job
end

-- Returns the log's length, and whether the report began at its end.
local function extend(job, report, first)
  local length = call('LLEN', P .. 'log:' .. job.id)
  if length ~= report.offset then return length, false end
  if report.count > 0 then append(job, report, first) end
  return length + report.count, true
end

local function apply(report, first)
  local job = fenced(report.job, report.token, report.node)
  if not job then return -1 end
  -- A failover may have undone the attempt's restart, so that the log is another answer's, or its claim.
  if report.restarted and not job.attempt.restarted then
    interrupt(job, 'drained', 'Redis lost the start of the attempt', report.node)
    return -1
  end
  if job.attempt.claim_by then take_up(job, report.node) end
  local node, ending, length, fits = get_node(report.node), report.ending, report.count, nil
  if job.attempt.node == node.id then
    if report.pieces and not Text.adopt_pieces(job, report.pieces) then return -2 end
    length, fits = extend(job, report, first)
    if not fits then return length end
    note_progress(job, report)
    if not ending and is_counted(report, first) then Holdings.grow(job, length * #argv[first]) end
  end
  if not ending then return length end
  if ending.outcome == 'completed' or ending.outcome == 'failed' then
    job.usage = ending.usage
    if ending.outcome == 'completed' then
      count_success(node)
      blame.success(job)
    end
    finish(job, ending.outcome, ending.error, node.id)
  else
    hand_back(job, node, ending)
  end
  return -1
end

local function take(report, first)
  local job = unchanged_job(report, first)
  return job and extend(job, report, first) or apply(report, first)
end

-- Redis undoes nothing after an error, so this ends the job from wherever its report left it.
local function fail_alone(report, problem)
  local job, text = get_job(report.job), type(problem) == 'table' and problem.err or problem
  local failure = {status = 500, code = 'report_failed', message = 'Redis could not record the answer: ' .. text}
  if job.ended then job.status, job.ended = 'running', nil end
  job.usage = nil
  if call('TYPE', P .. 'log:' .. job.id).ok ~= 'list' then call('UNLINK', P .. 'log:' .. job.id) end
  if pcall(finish, job, 'failed', failure, report.node) then return end
  -- Ending it is what fails. Its client is told all the same.
  job.status, job.ended, job.error, job.length = 'failed', now, failure, job.length or 0
  job.text_until, job.forget_at = now + job.keep, now + job.keep
  changed_jobs[job.id], ended_jobs[job.id] = true, true
  Holdings.close(job)
end

local lengths, first = {}, FIRST_RAW
for i, report in ipairs(args.reports) do
  local ok, length = pcall(take, report, first)
  if not ok then pcall(fail_alone, report, length) end
  lengths[i], first = ok and length or -1, first + report.count
end
return lengths

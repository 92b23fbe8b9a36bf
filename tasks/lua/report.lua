-- One flush of a worker: log entries for many attempts, and the ends of some.
-- args: reports, each {job, token, node, offset, count, first_ago?, prompt_tokens?, fragile?, restarted?, ending?}
-- raw: the entries of all reports, in order
-- result: for each report the log's length, from which the worker goes on; -1 if the attempt is over

-- Beyond this a gateway is only told to read, so that its subscription never backs up.
local LARGEST_FRAME = 65536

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

-- A prefill engine that dies fails every decode leg that waits for its cache, so those count as one.
local function counted_already(attempt, node)
  return attempt.prefill and attempt.node == node.id and not attempt.first_token
    and node.fails and attempt.started < (node.failed or 0)
end

local function hand_back(job, node, ending)
  local cause = ending.outcome
  if cause == 'busy' then
    node.busy_until, changed_nodes[node.id] = now + ending.pause, true
  elseif not BLAMELESS[cause] and (cause == 'stalled' or not counted_already(job.attempt, node)) then
    count_failure(node, cause == 'stalled')
  end
  -- Until a heartbeat says otherwise, so that the job does not come straight back to a dead engine.
  if cause == 'unreachable' or cause == 'engine_died' then node.up, changed_nodes[node.id] = nil, true end
  interrupt(job, cause, ending.detail, node.id, node.id)
end

-- Most reports only add to the log of a job whose record already says all that they do.
local function unchanged_job(report)
  local job = not report.ending and report.offset > 0 and peek_job(report.job)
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
    length, fits = extend(job, report, first)
    if not fits then return length end
    note_progress(job, report)
  end
  if not ending then return length end
  if ending.outcome == 'completed' or ending.outcome == 'failed' then
    job.usage = ending.usage
    if ending.outcome == 'completed' then count_success(node) end
    finish(job, ending.outcome, ending.error, node.id)
  else
    hand_back(job, node, ending)
  end
  return -1
end

local lengths, first = {}, FIRST_RAW
for i, report in ipairs(args.reports) do
  local job = unchanged_job(report)
  lengths[i] = job and extend(job, report, first) or apply(report, first)
  first = first + report.count
end
return lengths

-- What a node's check found, and the attempts whose faults led to it. lib/blame.lua has the rules.
-- args: node, id (so that a repeat changes nothing), verdict, detail?, faults ({job, attempt} each)
-- result: null

local node, verdict = get_node(args.node), args.verdict
if not node or node.last_check == args.id then return nil end
node.last_check = args.id
if verdict == 'works' and node.failing then
  node.failing = nil
  if node.open_until then node.open_until = min(node.open_until, now) end
elseif verdict == 'gone' then
  node.up = nil
elseif verdict == 'errs' or verdict == 'hangs' then
  -- Only a job's fault sets it, since a job's success may have overtaken this check.
  if #args.faults > 0 then node.failing = args.detail end
  for _ = 1, #args.faults do count_failure(node, verdict == 'hangs') end
end
update_node(node)
for _, fault in ipairs(args.faults) do
  local job = get_job(fault.job)
  if job and not job.ended then blame.checked(job, fault.attempt, node, verdict) end
end

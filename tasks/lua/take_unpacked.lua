-- Lends a worker some ended jobs whose logs are to be packed. If it does not pack them, another will.
-- args: most
-- result: the jobs, or null if none is waiting

local LOAN = 30000

local key, taken = P .. 'unpacked', {}
for _, id in ipairs(call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', 0, 8 * args.most)) do
  local job = get_job(id)
  if job and job.ended and job.text_until > now then
    call('ZADD', key, now + LOAN, id)
    taken[#taken + 1] = job
    if #taken == args.most then break end
  else
    call('ZREM', key, id)
  end
end
return or_nil(taken)

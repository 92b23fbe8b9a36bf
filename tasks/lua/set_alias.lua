-- Points a public name at a model, wholly or for a percentage of requests. The rest go where they went before.
-- args: name, model, percent
-- result: {alias} or {refused}

if not get_model(args.model) then return {refused = 'unknown'} end
local alias = {model = args.model, percent = args.percent}
if args.percent < 100 then
  local old = decoded(call('HGET', P .. 'aliases', args.name))
  if old then
    alias.previous = old.previous or old.model
  elseif get_model(args.name) then
    alias.previous = args.name
  else
    return {refused = 'no_previous'}
  end
end
call('HSET', P .. 'aliases', args.name, cjson.encode(alias))
return {alias = alias}

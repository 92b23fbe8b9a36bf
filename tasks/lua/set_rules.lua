-- Stores the rules by which every model's jobs are routed and kept.
-- args: rules, replace? (without it, rules that are already stored stay)
-- result: the rules in force

local stored = decoded(call('GET', P .. 'rules'))
if stored and (stored.digest == args.rules.digest or not args.replace) then return stored end
call('SET', P .. 'rules', cjson.encode(args.rules))
for _, id in ipairs(call('HKEYS', P .. 'models')) do
  get_model(id).rules, changed_models[id] = args.rules, true
end
if stored then fleet_event('rules', 'routing', 'the rules were changed') end
return args.rules

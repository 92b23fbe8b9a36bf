-- A key's webhook secret, made now if it has none. It is a script so that a full Redis takes it too.
-- args: owner, fresh
-- result: the secret

call('HSETNX', P .. 'webhooks:secrets', args.owner, args.fresh)
return call('HGET', P .. 'webhooks:secrets', args.owner)

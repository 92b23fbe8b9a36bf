-- Replaces an entry of POST /workers, unless it was removed meanwhile.
-- args: id, engine (JSON text)
-- result: null

if call('HEXISTS', P .. 'engines', args.id) == 1 then call('HSET', P .. 'engines', args.id, args.engine) end

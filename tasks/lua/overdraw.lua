-- Writes one piece of a draft to a Redis that is past `maxmemory`, and so refuses the plain command.
-- args: verb, key, place, ttl
-- raw: the piece
-- result: null

call(args.verb, args.key, args.place, argv[FIRST_RAW])
call('PEXPIRE', args.key, args.ttl, 'NX')
call('PEXPIRE', args.key, args.ttl, 'GT')

-- One bounded pass of expiry. From a gateway it is also its sign of life.
-- args: interval, gateway?
-- result: whether more may be overdue

if args.gateway then hear_gateway(args.gateway) end
return sweep(args.interval)

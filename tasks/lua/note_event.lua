-- Adds a fleet event.
-- args: kind, subject, text
-- result: null

fleet_event(args.kind, args.subject, args.text)

-- Dispatches a model: a hold has run out, or the last pass stopped at its bound.
-- args: model
-- result: null

stirred[args.model] = true

web: inferq web
worker: inferq worker
prefill: inferq worker --role prefill
decode: inferq worker --role decode
bridge: inferq worker --bridge
clock: inferq clock
scaler: inferq scaler

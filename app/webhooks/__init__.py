"""Webhooks for jobs and batches. Their Redis keys, after the prefix; times are Redis's, in milliseconds.

webhook:ID              string  the event of that job or batch and its deliveries, as JSON; expires
webhooks:due            zset    the pending events of inferq 0.1.0, until the clock has given each a message
webhooks:secrets        hash    owner -> the secret that signs its events
webhooks:sending:GROUP  zset    job or batch -> when its delivery under way counts as lost; expires
webhooks:waiting:GROUP  zset    job or batch -> since when it waits for a place in that group; expires
webhooks:slow:GROUP     string  set while that group counts as slow; expires

tasks/lua/lib/webhooks.lua makes the groups.
"""

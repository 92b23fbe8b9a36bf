"""Webhooks for jobs and batches. Their Redis keys, after the prefix; times are Redis's, in milliseconds.

webhook:ID              string  the event of that job or batch and its deliveries, as JSON; expires
webhooks:due            zset    job or batch -> when its event is next put on the chores queue
webhooks:secrets        hash    owner -> the secret that signs its events
webhooks:sending:OWNER  zset    job or batch -> when its delivery under way counts as lost; expires
webhooks:slow:OWNER     string  set while that key's receiver counts as slow; expires
"""

"""Managing API keys, and reading their usage. tasks/keys.py lists the Redis keys: `keys` and `usage:DAY`."""

"""Managing API keys, and reading their usage. tasks/redis/layout.py lists `keys` and `usage:DAY`; there is also

teams  hash  a team's name -> the secret of its keys' cache salts
"""

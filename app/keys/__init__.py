"""API keys and their usage. Beside `keys` and `usage:DAY` (see tasks/redis/layout.py), Redis holds

teams  hash  a team's name -> the secret of its keys' cache salts
"""

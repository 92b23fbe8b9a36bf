"""The child process of each clock, which runs batches and delivers webhooks. Its Redis keys:

dramatiq:*    the chores queue, in Dramatiq's own layout
chores:taken  hash  a chore that a process holds -> when the clock first saw that
"""

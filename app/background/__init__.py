"""The child process of each clock, which runs batches and delivers webhooks. Its Redis keys:

dramatiq:*    the chores queue, in Dramatiq's own layout
chores:heard  hash  such a process -> "its last Dramatiq heartbeat, when the clock first saw that"
"""

"""The built-in engine. A worker imports only `settings` and `child`; the rest runs in the child process."""

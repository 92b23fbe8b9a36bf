"""Starting inferq's own child processes."""

import sys


def python_command(module: str, *args: str) -> list[str]:
    """`-P` keeps the working folder off the path, where a user's `app.py` or `tasks/` would shadow ours."""
    return [sys.executable, "-P", "-m", module, *args]


def inferq_command(*args: str) -> list[str]:
    return python_command("app.cli", *args)

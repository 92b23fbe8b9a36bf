"""The garbage collector's settings for a process that serves."""

import gc


def collect_less() -> None:
    """Call once it has started. What exists by then stays, and a pass over it would pause every stream."""
    gc.freeze()
    gc.set_threshold(5000)

"""How a process that serves manages its memory."""

import gc

_LARGE_BODY = 4 << 20


def tune_memory() -> None:
    """Call once it has started."""
    # What exists by now stays, and a pass over it would pause every stream.
    gc.freeze()
    gc.set_threshold(5000)
    # glibc reuses blocks up to the largest yet freed. Else each copy of a long prompt faults in new pages.
    bytes(_LARGE_BODY)

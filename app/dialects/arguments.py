"""A call's arguments for a client that parses them as they grow, and fails on what is no JSON."""

import json

import jiter

from tasks.engine import Json

# Each check reads all that came before, so a long text is let through in ever longer pieces.
_GROWTH = 16


def parsed(text: str, *, partly: bool = False) -> Json | None:
    """None unless it is an object, or `partly` the beginning of one."""
    try:
        value = jiter.from_json(text.encode(), allow_inf_nan=False, partial_mode=partly)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class Arguments:
    def __init__(self) -> None:
        self.passed = ""
        self._waiting: list[str] = []
        self._size = self._checked = 0

    def add(self, piece: str) -> None:
        self._waiting.append(piece)
        self._size += len(piece)
        if (self._size - self._checked) * _GROWTH < self._size:
            return
        self._checked, text = self._size, self.passed + "".join(self._waiting)
        # A call that was held comes in one piece, and what is wrong with it can still be said.
        first = not self.passed and len(self._waiting) == 1
        if parsed(text, partly=not first) is not None:
            self.passed, self._waiting = text, []

    def end(self) -> bool:
        """Whether `passed` is now an object. What the model wrote instead of one is passed inside one."""
        text = self.passed + "".join(self._waiting)
        if parsed(text) is not None:
            self.passed = text
        elif not self.passed:
            self.passed = json.dumps({"invalid_arguments": text} if text.strip() else {}, ensure_ascii=False)
        else:
            return False
        return True

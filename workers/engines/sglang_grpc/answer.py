"""From token ids to the text that may be sent."""

from collections.abc import Callable, Iterable


class AnswerDecoder:
    """Holds back what may still become a stop string, and the ids that go with it."""

    def __init__(self, decode: Callable[[int], str], stops: list[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._text = ""
        self._ids: list[int] = []
        self.tokens = 0
        self.stopped = False

    def replay(self, ids: list[int], sent: str) -> None:
        """Start where an earlier attempt ended: it made `ids`, and had sent `sent` of their text."""
        self.add(ids)
        self._text, self._ids = self._text[len(sent) :], []

    def add(self, ids: Iterable[int]) -> None:
        for token in ids:
            if self.stopped:
                return
            self._ids.append(token)
            self.tokens += 1
            before = len(self._text)
            self._text += self._decode(token)
            found = (self._text.find(stop, max(before - len(stop), 0)) for stop in self._stops)
            if (at := min((at for at in found if at >= 0), default=None)) is not None:
                self._text, self.stopped = self._text[:at], True

    def take(self, last: bool = False) -> tuple[str, list[int]] | None:
        """The text that is safe to send, with all ids since the last time; None if there is nothing."""
        text = self._text
        safe = len(text)
        if not last:
            starts = (at for at in range(safe) if any(stop.startswith(text[at:]) for stop in self._stops))
            safe = next(starts, safe)
        if not safe and not (last and self._ids):
            return None
        ids, self._ids, self._text = self._ids, [], text[safe:]
        return text[:safe], ids

"""Reads a client's JSON. A value of the wrong type is refused by its path; one that nobody reads is not."""

from collections.abc import Iterator
from typing import Any, TypeVar

from tasks.engine import Json
from tasks.runtime.errors import Refusal

T = TypeVar("T")

_NOUNS: dict[type, str] = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


class Fields:
    def __init__(self, value: Json, path: str = "") -> None:
        self.value, self._path = value, path

    def get(self, name: str, kind: type[T]) -> T | None:
        found = self.value.get(name)
        if found is None or isinstance(found, kind):
            return found
        raise self.invalid(name, f"must be {_NOUNS[kind]}")

    def need(self, name: str, kind: type[T]) -> T:
        if (found := self.get(name, kind)) is None:
            raise self.invalid(name, "is required")
        return found

    def text(self, name: str) -> str:
        return self.get(name, str) or ""

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.")

    def each(self, name: str, text_as: str | None = None) -> Iterator["Fields"]:
        """The objects of a list. With `text_as`, a string stands for one text of that type."""
        if text_as and isinstance(text := self.value.get(name), str):
            yield Fields({"type": text_as, "text": text})
            return
        for place, item in enumerate(self.get(name, list) or ()):
            if not isinstance(item, dict):
                raise self.invalid(f"{name}[{place}]", "must be an object")
            yield Fields(item, f"{self._path}{name}[{place}].")

    def only(self, *names: str) -> dict[str, Any]:
        return {name: self.value[name] for name in names if self.value.get(name) is not None}

    def invalid(self, name: str, problem: str, code: str = "invalid_value") -> Refusal:
        return Refusal(400, code, f"`{self._path}{name}` {problem}.", param=self._path + name)

    def unsupported(self, name: str) -> Refusal:
        """For what a chat model cannot do, and would answer otherwise without."""
        value = self.value.get(name)
        shown = f"is {value[:100]!r}, which " if isinstance(value, str) else ""
        return self.invalid(name, f"{shown}is not supported on this model", "unsupported_parameter")

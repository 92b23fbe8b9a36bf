from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of `inferq doctor`."""

    check: str
    status: Literal["ok", "warn", "fail"]
    text: str
    fix: str | None = None

"""Puts each Lua script together: the shared library, then the file of its own state change."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("lua")
# In order: each file uses only those before it.
_LIBRARY = (
    *("base", "notify", "pools", "breaker", "waiting", "slots", "accounting", "history", "ending"),
    *("affinity", "eligibility", "policies", "choose", "sharing", "dispatch"),
    *("membership", "sweep", "watching", "commit"),
)
# A full Redis refuses new work, and still takes heartbeats, tokens and finishes.
_NEW_WORK = {"submit"}


@dataclass(frozen=True)
class Script:
    source: str
    sha: str


@cache
def script(name: str) -> Script:
    flags = "" if name in _NEW_WORK else " flags=allow-oom"
    library = "\n".join((_FOLDER / "lib" / f"{part}.lua").read_text() for part in _LIBRARY)
    body = (_FOLDER / f"{name}.lua").read_text()
    source = f"#!lua{flags}\n{library}\nlocal function main()\n{body}\nend\nreturn commit(main())\n"
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())

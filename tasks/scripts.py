"""Puts the Lua together: the shared library, then the file of each state change.

Redis keeps it as a function library, so the shared part is set up once. As a plain script it is set up on
every call, which costs more than most state changes; that is only for a Redis that refuses functions.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).with_name("lua")
# In order: each file uses only those before it. Lua allows them 200 top-level locals in all.
_LIBRARY = (
    *("base", "notify", "pools", "breaker", "waiting", "limits", "slots", "accounting"),
    *("text", "holdings", "history"),
    *("ending", "blame", "interrupting", "aliases", "missing", "webhooks"),
    *("affinity", "eligibility", "policies", "choose", "sharing", "dispatch"),
    *("membership", "sweep", "watching", "commit"),
)
# Every script runs on a full Redis, which thus takes heartbeats, tokens and finishes. It refuses a new body.
_FLAG = "allow-oom"


class Script(NamedTuple):
    source: str
    sha: str


class Scripts:
    def __init__(self, shared: str, bodies: dict[str, str]) -> None:
        self.shared, self.bodies = shared, bodies
        self._plain: dict[str, Script] = {}
        mains = "".join(f"function mains.{name}()\n{body}\nend\n" for name, body in bodies.items())
        # Named by its content, so that two releases can share a Redis during an upgrade.
        self._name = f"inferq_{_sha(shared + mains)[:12]}"
        # While a library loads, Lua's own functions are out of reach, so the first call does the set-up.
        parts = [
            f"#!lua name={self._name}\nlocal run, mains\nlocal function set_up()\n{shared}\n",
            f"run, mains = run_script, {{}}\n{mains}end\n",
        ]
        for name in bodies:
            parts.append(
                f"redis.register_function{{function_name = '{self.function(name)}', flags = {{'{_FLAG}'}},\n"
                "  callback = function(_, given)\n"
                f"    if not run then set_up() end\n    return run(mains.{name}, given)\n  end}}\n"
            )
        self.source = "".join(parts)

    def function(self, name: str) -> str:
        return f"{self._name}_{name}"

    def plain(self, name: str) -> Script:
        if name not in self._plain:
            main = f"function()\n{self.bodies[name]}\nend"
            source = f"#!lua flags={_FLAG}\n{self.shared}\nreturn run_script({main}, ARGV)\n"
            self._plain[name] = Script(source, _sha(source))
        return self._plain[name]


@cache
def scripts() -> Scripts:
    shared = "\n".join((_FOLDER / "lib" / f"{part}.lua").read_text() for part in _LIBRARY)
    return Scripts(shared, {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.lua"))})


def _sha(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()

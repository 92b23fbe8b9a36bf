"""Bundles the Lua for Redis, which has no `require` of its own.

Redis keeps the bundle as a function library, so modules are set up once. A plain script sets them up on every
call, which costs more than most verbs do; that is only for a Redis that refuses functions.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tasks.redis.layout import SHARED_CONSTANTS

FOLDER = Path(__file__).parents[1] / "lua"
REQUIRE = re.compile(r"^local \w+ = require '([\w.]+)'$", re.MULTILINE)

# Every verb runs on a full Redis, which thus takes heartbeats, tokens and finishes. It refuses a new body.
_FLAG = "allow-oom"
# While a library loads, Lua's own functions are out of reach, so a module is set up when first needed.
_LOADER = """local sources, loaded = {}, {}
local function require(name)
  loaded[name] = loaded[name] or sources[name]()
  return loaded[name]
end
local function run(verb, argv) return require('script').run(require(verb), argv) end
"""


class Script(NamedTuple):
    source: str
    sha: str


class Scripts:
    def __init__(self, modules: dict[str, str]) -> None:
        """By the names that `require` takes. Those of verbs start with "verbs."."""
        self.modules = modules
        self._plain: dict[str, Script] = {}
        # Named by its content, so that two releases can share a Redis during an upgrade.
        self._name = f"inferq_{_sha(repr(modules))[:12]}"
        verbs = [name.removeprefix("verbs.") for name in modules if name.startswith("verbs.")]
        self.source = self._bundle(f"name={self._name}", modules) + "".join(
            f"redis.register_function{{function_name = '{self.function(verb)}', flags = {{'{_FLAG}'}},\n"
            f"  callback = function(_, argv) return run('verbs.{verb}', argv) end}}\n"
            for verb in verbs
        )

    def function(self, verb: str) -> str:
        return f"{self._name}_{verb}"

    def plain(self, verb: str) -> Script:
        if verb not in self._plain:
            needed = self._with_imports(["script", f"verbs.{verb}"])
            source = self._bundle(f"flags={_FLAG}", needed) + f"return run('verbs.{verb}', ARGV)\n"
            self._plain[verb] = Script(source, _sha(source))
        return self._plain[verb]

    def _with_imports(self, names: list[str]) -> list[str]:
        for name in names:
            names += [each for each in REQUIRE.findall(self.modules[name]) if each not in {*names, "bundle"}]
        return names

    def _bundle(self, options: str, names: Iterable[str]) -> str:
        """The module `bundle` tells on which line each file starts, so that an error can name its own."""
        source, files = f"#!lua {options}\n{_LOADER}", []
        for name in names:
            source += f"sources['{name}'] = function()\n"
            files.append((f"{name.replace('.', '/')}.lua", source.count("\n") + 1))
            source += f"{self.modules[name]}\nend\n"
        return f"{source}sources.bundle = function() return {_literal({'files': files})} end\n"


@cache
def scripts() -> Scripts:
    modules = {"constants": f"return {_literal(SHARED_CONSTANTS)}"}
    for path in sorted(FOLDER.rglob("*.lua")):
        name = ".".join(path.relative_to(FOLDER).with_suffix("").parts)
        modules[name.removeprefix("lib.")] = path.read_text()
    return Scripts(modules)


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_literal(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return "true" if value is True else repr(value)


def _sha(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()

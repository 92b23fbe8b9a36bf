"""Finds a Redis server program, and offers to install one."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from tasks.runtime.errors import SetupError

OLDEST = 7
PROGRAMS = ("redis-server", "valkey-server")


@dataclass(frozen=True)
class Installer:
    source: str
    commands: list[list[str]]

    def __str__(self) -> str:
        return " && ".join(map(shlex.join, self.commands))


def redis_program(folder: Path, yes: bool) -> str:
    """The path of a new enough server. `yes` installs one without asking."""
    program, problem = _find(folder)
    if program:
        return program
    installers = list(_installers(folder))
    for installer in installers:
        question = f"{problem}. Install {installer.source} with `{installer}`?"
        if not (yes or (sys.stdin.isatty() and click.confirm(question, default=True, err=True))):
            continue
        click.echo(f"Installing {installer.source}: {installer}", err=True)
        # A failed `apt-get update` need not stop the install, so only the outcome is judged.
        for command in installer.commands:
            subprocess.run(command, stdout=sys.stderr, check=False)
        program, problem = _find(folder)
        if program:
            return program
    remedy = f"run `{installers[0]}`" if installers else f"install Redis {OLDEST}+ or Valkey"
    raise SetupError(f"{problem}: {remedy}, or set REDIS_URL.")


def _find(folder: Path) -> tuple[str | None, str]:
    """A usable program, or why there is none. One in the data folder wrote its files, so it comes first."""
    problem = "No redis-server or valkey-server is on PATH"
    for place in (str(folder / "tools/bin"), None):
        for name in PROGRAMS:
            if program := shutil.which(name, path=place):
                version = _major_version(program)
                if version is not None and version >= OLDEST:
                    return program, ""
                fault = (
                    "does not run" if version is None else f"is version {version}, and inferq needs {OLDEST}"
                )
                problem = f"{program} {fault}"
    return None, problem


def _major_version(program: str) -> int | None:
    try:
        output = subprocess.run([program, "--version"], capture_output=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb" v=(\d+)\.", output)
    return int(found[1]) if found else None


def _installers(folder: Path) -> Iterator[Installer]:
    """What this machine can do, the least intrusive first."""
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        create = [conda, "create", "-q", "-y", "-p", str(folder / "tools")]
        channel = ["--override-channels", "-c", "conda-forge"]
        yield Installer("conda-forge's Redis into the data folder", [[*create, *channel, "redis-server"]])
    if shutil.which("apt-get"):
        apt = ["apt-get"] if os.geteuid() == 0 or not shutil.which("sudo") else ["sudo", "apt-get"]
        yield Installer(
            "Debian's Redis", [[*apt, "update", "-qq"], [*apt, "install", "-qq", "-y", "redis-server"]]
        )
    if shutil.which("brew"):
        yield Installer("Homebrew's Redis", [["brew", "install", "redis"]])

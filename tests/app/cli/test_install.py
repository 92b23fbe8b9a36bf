"""Finding and installing Redis. The package managers are scripts here, except in the opt-in test."""

import io
import shutil
import sys

import pytest

from app.cli.local.install import redis_program
from tasks.runtime.errors import SetupError
from tests.app.cli.programs import bare_path, script

REDIS = shutil.which("redis-server")


@pytest.fixture
def path(tmp_path, monkeypatch):
    folder = bare_path(tmp_path / "bin", "ln", "mkdir")
    monkeypatch.setenv("PATH", str(folder))
    script(folder / "sudo", 'exec "$@"')
    return folder


def type_in(monkeypatch, text):
    terminal = io.StringIO(text)
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)


def offer_conda(path):
    script(path / "micromamba", f'mkdir -p "$5/bin" && ln -s {REDIS} "$5/bin/redis-server"')


def offer_system(path, manager):
    script(path / manager, f'[ "$1" = install ] && ln -sf {REDIS} {path}/redis-server')


def test_valkey_is_taken_when_redis_is_too_old(path, tmp_path):
    script(path / "redis-server", "echo Redis server v=6.0.16 sha=0")
    with pytest.raises(SetupError, match="redis-server is version 6, and inferq needs 7"):
        redis_program(tmp_path, yes=True)
    script(path / "valkey-server", "echo Valkey server v=8.1.0 sha=0")
    assert redis_program(tmp_path, yes=False) == str(path / "valkey-server")


def test_conda_forge_goes_into_the_data_folder_and_is_found_again(path, tmp_path):
    offer_conda(path)
    offer_system(path, "apt-get")
    folder = tmp_path / "my data"
    assert redis_program(folder, yes=True) == str(folder / "tools/bin/redis-server")
    assert redis_program(folder, yes=False) == str(folder / "tools/bin/redis-server")
    assert not (path / "redis-server").exists()


@pytest.mark.parametrize("manager", ["apt-get", "brew"])
def test_the_next_source_is_tried_when_one_fails(path, tmp_path, manager):
    script(path / "micromamba", "exit 1")
    offer_system(path, manager)
    assert redis_program(tmp_path, yes=True) == str(path / "redis-server")


def test_a_terminal_is_asked_first(path, tmp_path, monkeypatch):
    offer_conda(path)
    type_in(monkeypatch, "n\n")
    with pytest.raises(SetupError, match="run `micromamba create"):
        redis_program(tmp_path, yes=False)
    assert not (tmp_path / "tools").exists()
    type_in(monkeypatch, "y\n")
    assert redis_program(tmp_path, yes=False) == str(tmp_path / "tools/bin/redis-server")


def test_with_nobody_to_ask_it_names_the_one_command(path, tmp_path):
    offer_system(path, "brew")
    with pytest.raises(SetupError, match=r"is on PATH: run `brew install redis`, or set REDIS_URL\.$"):
        redis_program(tmp_path, yes=False)
    assert not (path / "redis-server").exists()


@pytest.mark.optin
def test_the_real_conda_forge_package_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(bare_path(tmp_path / "bin", "micromamba")))
    assert redis_program(tmp_path / "my data", yes=True) == str(tmp_path / "my data/tools/bin/redis-server")

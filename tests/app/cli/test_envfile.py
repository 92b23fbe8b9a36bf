import os

import pytest

from app.cli.envfile import LARGEST, load_env_file, read_env_file
from tasks.runtime.errors import SetupError

TEXT = """# settings
REDIS_URL=redis://127.0.0.1:6379/0

export PORT = 8000  # the gateway
INFERQ_NAME="café worker"
INFERQ_ADMIN_KEY=a${HOME}#b=
"""
VALUES = {
    "REDIS_URL": "redis://127.0.0.1:6379/0",
    "PORT": "8000",
    "INFERQ_NAME": "café worker",
    "INFERQ_ADMIN_KEY": "a${HOME}#b=",
}


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("export", "\ufeffexport").encode(),
        TEXT.rstrip().encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "joined", "no-last-newline"],
)
def test_the_ways_of_saving_it_read_the_same(tmp_path, raw):
    (tmp_path / ".env").write_bytes(raw)
    assert read_env_file(tmp_path / ".env") == VALUES


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"A=1\n\n\nKEY: secret\n", "Line 4 .* is not KEY=value"),
        (b"A=1\nsecret\n", "Line 2 .* is not KEY=value"),
        (b'KEY="secret\nB=2\n', "Line 1 .* is not KEY=value"),
        ("A=1\nKEY=“secret”\n".encode(), "Line 2 .* curly quotes"),
        ("A=1\nKEY=secret-é\n".encode("cp1252"), "Line 2 .* is not UTF-8"),
        ("KEY=secret\n".encode("utf-16-le"), "is not UTF-8"),
        ("KEY=secret\n".encode("utf-16"), "Line 1 .* is not UTF-8.* PowerShell"),
        (b"#" * (LARGEST + 1), "larger than 1 MiB"),
    ],
    ids=["yaml", "bare", "open-quote", "curly", "cp1252", "utf16-no-bom", "utf16", "huge"],
)
def test_what_cannot_be_read_is_named_without_its_text(tmp_path, monkeypatch, raw, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_bytes(raw)
    with pytest.raises(SetupError, match=message) as caught:
        read_env_file((tmp_path / ".env").relative_to(tmp_path))
    assert "secret" not in str(caught.value)


def test_variables_that_are_set_win(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERQ_SET", "shell")
    monkeypatch.setenv("INFERQ_UNSET", "")
    monkeypatch.delenv("INFERQ_UNSET")
    (tmp_path / ".env").write_text("INFERQ_SET=file\nINFERQ_UNSET=file\n")
    load_env_file(tmp_path / ".env")
    assert (os.environ["INFERQ_SET"], os.environ["INFERQ_UNSET"]) == ("shell", "file")


def test_a_folder_of_that_name_is_passed_over(tmp_path):
    (tmp_path / ".env").mkdir()
    before = dict(os.environ)
    load_env_file(tmp_path / ".env")
    assert dict(os.environ) == before

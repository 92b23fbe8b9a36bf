"""The admin key of a gateway that was given none. It is kept in the data folder, for this user alone."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

FILE_NAME = "admin-key"


def read_local_key(folder: Path) -> str | None:
    try:
        return (folder / FILE_NAME).read_text(errors="replace").strip() or None
    except OSError:
        return None


def make_local_key(folder: Path) -> str:
    """The folder's key, which is made if there is none. Raises an OSError."""
    path = folder / FILE_NAME
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place when it is whole, so that gateways that start together get the same one.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
            print("sk-inferq-admin-" + secrets.token_hex(24), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    if not (key := path.read_text(errors="replace").strip()):
        raise OSError(0, "it is empty; delete it to get a new one")
    return key

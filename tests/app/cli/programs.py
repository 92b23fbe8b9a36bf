"""Shell scripts that take the place of installers, and a PATH that holds only what a test chooses."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[3]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def bare_path(folder, *programs):
    folder.mkdir(exist_ok=True)
    for name in programs:
        (folder / name).symlink_to(shutil.which(name))
    return folder

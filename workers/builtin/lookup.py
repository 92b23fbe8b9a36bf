"""Whether a model exists, without loading it: for one that sleeps until its first request.

The lookup has a process of its own, because Hugging Face's library prints, and may wait for long.
"""

import signal
import subprocess
import sys

from tasks.runtime.children import python_command
from tasks.runtime.errors import EXIT_SETUP, SetupError
from workers.builtin.process import require_local_extra

PATIENCE = 10  # seconds; if Hugging Face has not answered by then, the first worker will ask again


def check_model(model: str, revision: str | None) -> None:
    require_local_extra()
    command = python_command(__name__, model, revision or "")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode == EXIT_SETUP:
        raise SetupError(done.stdout.strip())


def main(model: str, revision: str) -> None:
    from workers.builtin.model_files import ModelFiles

    signal.alarm(PATIENCE)
    try:
        ModelFiles(model, revision or None, progress=lambda text: None)
    except SetupError as error:
        print(error)
        sys.exit(EXIT_SETUP)


if __name__ == "__main__":
    main(*sys.argv[1:])

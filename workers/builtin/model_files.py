"""A model's files: a folder of the operator's, or a download from Hugging Face."""

import errno
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm

from tasks.runtime.errors import SetupError

Progress = Callable[[str], None]

_CONFIG = ["config.json", "modules.json"]
_ALL = ["*.json", "*.jinja", "*.safetensors", "merges.txt", "vocab.txt", "*.model"]
# Other runtimes' copies of the weights, and leftovers of training.
_NEVER = ["*/*.safetensors", "consolidated*", "onnx/*", "openvino/*", "original/*", "trainer_state.json"]
_LONGEST_PAUSE = 30


class ModelFiles:
    """`folder` may at first hold only the configuration: a model can be refused before the big download."""

    def __init__(self, model: str, revision: str | None, progress: Progress) -> None:
        self.model = model
        self._revision = revision
        self._progress = progress
        self.folder = Path(os.path.expanduser(model))
        self._own = os.path.isdir(self.folder)
        if not self._own:
            if model.startswith(("/", ".", "~")):
                raise SetupError(f"There is no model folder {model}.")
            self._download(_CONFIG)
        if not (self.folder / "config.json").is_file():
            raise SetupError(f"{model} has no config.json, so it is not a transformers model.")

    def complete(self) -> str:
        """Fetch the rest. Returns a name for exactly these weights, which is the same on any host."""
        if not self._own:
            self._download(_ALL)
        if not any(self.folder.glob("*.safetensors")):
            raise SetupError(f"{self.model} has no safetensors weights, the only kind that the engine loads.")
        if not self._own:
            return f"{self.model}@{self.folder.name}"
        self._progress("reading the model's files")
        digest = hashlib.sha256()
        for path in sorted({path for pattern in _ALL for path in self.folder.glob(pattern)}):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"folder@{digest.hexdigest()[:40]}"

    def _download(self, patterns: list[str]) -> None:
        """Tries for as long as the trouble is of a kind that passes."""
        pause = 1
        while True:
            try:
                found = snapshot_download(
                    self.model,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=_NEVER,
                    tqdm_class=_reporting_bar(self._progress),
                )
                break
            except Exception as error:
                self._raise_if_lasting(error)
                cause = type(error.__cause__ or error).__name__
                self._progress(f"cannot download {self.model} from Hugging Face ({cause}); trying again")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self.folder = Path(found)

    def _raise_if_lasting(self, error: Exception) -> None:
        name = self.model + (f" at revision {self._revision}" if self._revision else "")
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            raise SetupError(
                f"The model {name} is neither a folder nor open to you on Hugging Face"
                " (a private or gated one needs HF_TOKEN)."
            )
        if constants.HF_HUB_OFFLINE:
            raise SetupError(f"The model {name} is not in the cache, and HF_HUB_OFFLINE is set.")
        if isinstance(error, OSError) and error.errno in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EACCES,
            errno.EROFS,
        ):
            raise SetupError(
                f"The model {name} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}."
            )


def _reporting_bar(progress: Progress) -> type:
    shown = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal shown
            self.n += n or 0
            megabytes = round(self.n / 1e6)
            if self._counts_bytes and megabytes > shown:
                shown = megabytes
                progress(f"downloading {megabytes} of {max(megabytes, round((self.total or 0) / 1e6))} MB")

    return Bar

"""A model's files: a folder of the operator's, or a download from Hugging Face."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm  # type: ignore[import-untyped]

from tasks.errors import SetupError

Progress = Callable[[str], None]

_CONFIG = ["config.json", "modules.json"]
_ALL = ["*.json", "*.jinja", "*.safetensors", "merges.txt", "vocab.txt", "*.model"]
# Other runtimes' copies of the weights, and leftovers of training.
_NEVER = ["*/*.safetensors", "consolidated*", "onnx/*", "openvino/*", "original/*", "trainer_state.json"]


class HubAway(Exception):
    """Hugging Face did not answer, and the model is not in the cache. That may pass."""


class ModelFiles:
    def __init__(self, model: str, revision: str | None, progress: Progress) -> None:
        self._model = model
        self._revision = revision
        self._progress = progress
        folder = Path(model).expanduser()
        self._folder = folder if os.path.isdir(folder) else None
        if self._folder is None and model.startswith(("/", ".", "~")):
            raise SetupError(f"There is no model folder {model}.")

    def config(self) -> Path:
        """A folder with at least config.json, so that a model can be refused before the big download."""
        folder = self._folder or self._download(_CONFIG)
        if not (folder / "config.json").is_file():
            raise SetupError(f"{self._model} has no config.json, so it is not a transformers model.")
        return folder

    def complete(self) -> tuple[Path, str]:
        """The folder with every file, and a name for exactly these weights that is the same on any host."""
        folder = self._folder or self._download(_ALL)
        if not any(folder.glob("*.safetensors")):
            raise SetupError(
                f"{self._model} has no safetensors weights, the only kind that the engine loads."
            )
        if self._folder is None:
            return folder, f"{self._model}@{folder.name}"
        self._progress("reading the model's files")
        digest = hashlib.sha256()
        for path in sorted({path for pattern in _ALL for path in folder.glob(pattern)}):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return folder, f"folder@{digest.hexdigest()[:40]}"

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(
                    self._model,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=_NEVER,
                    tqdm_class=_reporting_bar(self._progress),
                )
            )
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> Exception:
        name = self._model + (f" at revision {self._revision}" if self._revision else "")
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            return SetupError(
                f"The model {name} is neither a folder nor open to you on Hugging Face"
                " (a private or gated one needs HF_TOKEN)."
            )
        if constants.HF_HUB_OFFLINE:
            return SetupError(f"The model {name} is not in the cache, and HF_HUB_OFFLINE is set.")
        if (
            isinstance(error, OSError)
            and error.errno
            and not isinstance(error, ConnectionError | TimeoutError)
        ):
            return SetupError(
                f"The model {name} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}."
            )
        return HubAway(
            f"cannot download {name} from Hugging Face ({type(error.__cause__ or error).__name__})"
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

"""From a model's name to a service that is ready for work."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
import transformers

from tasks.engine import Role
from tasks.errors import SetupError
from workers.builtin import architectures, devices
from workers.builtin.embeddings import EmbeddingService, read_recipe
from workers.builtin.generation import GenerationService
from workers.builtin.hub import HubAway, ModelFiles, Progress
from workers.builtin.packing import pack_linears
from workers.builtin.server import Service
from workers.builtin.settings import BuiltinSettings

Found = TypeVar("Found")

_LONGEST_PAUSE = 30


def start(
    model: str, settings: BuiltinSettings, role: Role, slots: int | None, progress: Progress
) -> Service:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(settings.threads or devices.cores())
    device = devices.choose_device(settings.device)
    slots = slots or (16 if device.type == "cpu" else 64)
    files = ModelFiles(model, settings.revision, progress)

    folder = _patiently(files.config, progress)
    embeds = (folder / "modules.json").is_file()
    if embeds and role != "mixed":
        raise SetupError(f"{model} is an embedding model, which has no {role} leg: use --role mixed.")
    try:
        config = architectures.read_config(model, folder)
        if not embeds:
            architectures.check(model, config)
        folder, revision = _patiently(files.complete, progress)
        progress("loading the model")
        dtype = devices.choose_dtype(settings.dtype, device, config)
        weights = f"{revision}:{str(dtype).removeprefix('torch.')}"
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if embeds:
            recipe = read_recipe(model, folder)
            network = architectures.load_encoder(model, folder, dtype).to(device)
            return EmbeddingService(model, weights, network, tokenizer, recipe, settings, slots)
        network = architectures.load_decoder(model, folder, dtype).to(device)
        pack_linears(network)
        return GenerationService(model, weights, network, tokenizer, settings, role, slots)
    except SetupError:
        raise
    except Exception as error:  # damaged files and too little memory come in many types
        reason = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:300] or type(error).__name__
        raise SetupError(f"{model} cannot be loaded: {reason}.") from error


def _patiently(fetch: Callable[[], Found], progress: Progress) -> Found:
    pause = 1
    while True:
        try:
            return fetch()
        except HubAway as error:
            progress(f"{error}; trying again")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)

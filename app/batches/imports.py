"""Starts a batch from a file that somebody has handed to the gateway as it is."""

from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO

from app.batches.files import CHUNK_BYTES, delete_file, save_file
from app.batches.readers.input_file import InputFile, request_lines
from app.batches.readers.options import ReadOptions
from app.batches.records import Batch
from app.batches.settings import FileSettings
from app.batches.storage import BatchRequest, create_batch
from app.batches.text import BadInput
from app.batches.time_slice import give_way
from app.intake.callers import Caller
from app.intake.intake import Intake
from tasks.queue.models import model_names
from tasks.runtime.errors import Refusal


def batch_from_upload(
    intake: Intake,
    settings: FileSettings,
    caller: Caller,
    filename: str,
    stream: IO[bytes],
    options: ReadOptions,
) -> Batch:
    """The results of a table's rows are called row-1, row-2 and so on."""
    store = intake.store
    models = list(filter(caller.may_use, model_names(store)))
    with TemporaryFile() as upload, TemporaryFile(buffering=0) as lines:
        upload.writelines(_pieces(stream))
        upload.flush()
        endpoint, _ = intake.offload.run_in_child(
            caller.owner, _convert, b"", filename, options, models, files=(upload, lines)
        )
        file = save_file(intake, settings, caller, filename, _pieces(lines))
    try:
        return create_batch(store, settings, caller, BatchRequest(file.id, endpoint))
    except Refusal:
        delete_file(store, caller, file.id)
        raise


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while piece := file.read(CHUNK_BYTES):
        yield piece
        give_way()


def _convert(
    raw: bytes, filename: str, options: ReadOptions, models: list[str], upload: IO[bytes], lines: IO[bytes]
) -> tuple[str, bytes]:
    """Writes the upload's requests to `lines`, and returns their endpoint. It runs in a child process."""

    def only_model() -> str:
        if len(models) != 1:
            raise Refusal(400, "model_required", "Choose a model.", param="model")
        return models[0]

    source = InputFile(upload, filename, options)
    lines.writelines(request_lines(source, source.items(), only_model))
    if not lines.tell():
        raise BadInput(None, "empty_file", "The file holds no prompt.")
    return source.endpoint, raw

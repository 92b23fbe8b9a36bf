"""Starts a batch from a file that somebody has handed to the gateway as it is."""

from collections.abc import Iterator
from typing import IO

from app.batches.book import BatchRequest, create_batch
from app.batches.files import delete_file, save_file
from app.batches.readers.recipe import Recipe
from app.batches.readers.source import Source, request_lines
from app.batches.records import Batch
from app.batches.settings import FileSettings
from app.batches.text import BadInput
from app.intake.callers import Caller
from app.intake.intake import Intake
from tasks.errors import Refusal
from tasks.models import model_names


def batch_from_upload(
    intake: Intake, settings: FileSettings, caller: Caller, filename: str, stream: IO[bytes], recipe: Recipe
) -> Batch:
    """`stream` must be seekable. The results of a table's rows are called row-1, row-2 and so on."""
    store, source = intake.store, Source(stream, filename, recipe)

    def only_model() -> str:
        names = list(filter(caller.may_use, model_names(store)))
        if len(names) != 1:
            raise Refusal(400, "model_required", "Choose a model.", param="model")
        return names[0]

    def lines() -> Iterator[bytes]:
        line = None
        for line in request_lines(source, source.items(), only_model):
            yield line
        if line is None:
            raise BadInput(None, "empty_file", "The file holds no prompt.")

    file = save_file(intake, settings, caller, filename, lines())
    try:
        return create_batch(store, settings, caller, BatchRequest(file.id, source.endpoint))
    except Refusal:
        delete_file(store, caller, file.id)
        raise

"""Results, which come in any order, and the output file, which has them in the input's."""

import csv
import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from app.batches.lines import parse_line
from app.batches.readers.input_file import InputFile, InputRow
from app.batches.readers.options import Template, fold
from app.batches.readers.table import Table
from app.batches.readers.text_file import TextFile
from app.batches.spreadsheet import defuse
from app.batches.text import BadInput
from tasks.engine import Json

_EMPTY = {"code": "empty_prompt", "message": "The prompt is empty."}
_NOT_RUN = {"code": "not_run", "message": "The batch ended before this row was run."}


class Results:
    """Kept on disk, so that memory does not grow with the answers."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets: dict[str, int] = {}

    def __contains__(self, custom_id: str) -> bool:
        return custom_id in self._offsets

    def add(self, result: Json) -> None:
        self._offsets[result["custom_id"]] = self._scratch.seek(0, os.SEEK_END)
        self._scratch.write(msgspec.json.encode(result) + b"\n")

    def of(self, item: InputRow) -> Json:
        result: Json = {"custom_id": item.custom_id, "response": None}
        if item.custom_id in self:
            self._scratch.seek(self._offsets[item.custom_id])
            result |= msgspec.json.decode(self._scratch.readline())
        else:
            result["error"] = _NOT_RUN if item.body else _EMPTY
        if result["error"]:
            result["error"] = result["error"] | {"line": item.number}
        return result


class OutputFile:
    """A table, or JSON lines: by the name, else as the input is."""

    def __init__(self, path: Path, source: InputFile) -> None:
        self.path, self._source, suffix = path, source, path.suffix.lower()
        self.is_table = suffix in (".csv", ".tsv") or (
            source.format == "table" and suffix not in (".jsonl", ".ndjson", ".json")
        )
        # Where Excel writes semicolons, it also reads only those.
        own = ";" if source.delimiter == ";" else ","
        self._delimiter = {".csv": own, ".tsv": "\t"}.get(suffix, source.delimiter)
        self._added = [_unused(name, source.header) for name in ("answer", "error")]
        self.rows = self.failed = self.cut_off = 0

    def write(self, results: Results) -> None:
        with replacing(self.path) as stream:
            # Without the mark, Excel takes UTF-8 for the local code page.
            text = io.TextIOWrapper(stream, "utf-8-sig" if self.is_table else "utf-8", newline="")
            table = csv.writer(text, delimiter=self._delimiter)
            if self.is_table:
                table.writerow(map(defuse, self._source.header + self._added))
            for item in self._source.items():
                result = self._completed(item, results.of(item))
                if self.is_table:
                    error = result["error"]["message"] if result["error"] else ""
                    cells = [*item.cells, result["answer"] or "", error]
                    table.writerow(defuse(cell.replace("\0", "\ufffd")) for cell in cells)
                else:
                    text.write(msgspec.json.encode(result).decode() + "\n")
            text.detach()

    def _completed(self, item: InputRow, result: Json) -> Json:
        body = {} if result["error"] else (result["response"] or {}).get("body") or {}
        self.rows += 1
        self.failed += bool(result["error"])
        self.cut_off += _first(body.get("choices")).get("finish_reason") == "length"
        if not self._source.has_requests:
            result["input"] = self._input(item)
        if self.is_table or not self._source.has_requests:
            result.setdefault("answer", answer_of(body) if body else None)
        return result

    def _input(self, item: InputRow) -> Json:
        named: Json = {}
        for name, cell in zip(self._source.header, item.cells, strict=True):
            named[_unused(name, list(named)) if name in named else name] = cell
        return named

    def recall(self, results: Results) -> None:
        """Adds the good results that the file already holds."""
        with self.path.open("rb") as stream:
            file = TextFile(stream, most=None)
            earlier = self._earlier_rows(file) if self.is_table else _earlier_lines(file)
            for item, (number, cells, result) in zip(self._source.items(), earlier, strict=False):
                if result["error"]:
                    continue  # its prompt may well have been mended
                expected = item.cells if self.is_table or not self._source.has_requests else [item.custom_id]
                if list(map(_plain, cells)) != list(map(_plain, expected)):
                    raise BadInput(
                        number, "other_input", f"It is not the result for line {item.number} of the input."
                    )
                results.add(result | {"custom_id": item.custom_id})
            if more := next(earlier, None):
                raise BadInput(
                    more[0], "other_input", "It is beyond the input or --limit, and would be lost."
                )

    def _earlier_rows(self, file: TextFile) -> Iterator[tuple[int, list[str], Json]]:
        table = Table(file, Template.of_column(self._added[0]), header_line=1)
        if table.header[-2:] != self._added:
            raise BadInput(
                table.header_line, "other_input", f"Its last columns are not {' and '.join(self._added)}."
            )
        for number, (*cells, answer, error) in table.rows():
            yield number, cells, {"answer": answer, "error": error.strip() or None}


def _earlier_lines(file: TextFile) -> Iterator[tuple[int, list[str], Json]]:
    for number, text in file.lines():
        if text.strip():
            result = parse_line(number, text.encode())
            if not ("error" in result and isinstance(result.get("response"), dict | None)):
                raise BadInput(number, "other_input", "It is no result of `inferq batch`.")
            own = result.get("input")
            yield (
                number,
                list(map(str, own.values() if isinstance(own, dict) else [result.get("custom_id")])),
                result,
            )


def answer_of(body: Json) -> str:
    """The text of an answer; what has none, such as a tool call or an embedding, as JSON."""
    choice = _first(body.get("choices"))
    message = choice.get("message") or {}
    # /v1/responses has blocks in its output, and /v1/messages at the top.
    blocks = [block for part in body.get("output") or [body] for block in part.get("content") or ()]
    text = "".join(
        block.get("text") or "" for block in blocks if block.get("type") in ("text", "output_text")
    )
    found = (
        message.get("content")
        or choice.get("text")
        or text
        or message.get("tool_calls")
        or message.get("refusal")
        or _first(body.get("data")).get("embedding")
        or ("" if choice else body)
    )
    return found if isinstance(found, str) else msgspec.json.encode(found).decode()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file is there whole or not at all."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".inferq-") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def _first(items: Any) -> Json:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}


def _plain(cell: str) -> str:
    """The same for a cell whether or not it has been defused."""
    return re.sub(r"^['\s]+", "", cell).rstrip()


def _unused(name: str, taken: list[str]) -> str:
    folded, candidate, number = set(map(fold, taken)), name, 1
    while fold(candidate) in folded:
        number += 1
        candidate = f"{name}_{number}"
    return candidate

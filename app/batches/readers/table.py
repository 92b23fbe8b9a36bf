"""CSV and TSV as spreadsheets and people write them. The header is the row that names the wanted columns."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from app.batches.readers.options import Template, find_columns, fold, listed, usual_columns
from app.batches.readers.text_file import LONGEST_LINE, TextFile
from app.batches.text import BadInput

csv.field_size_limit(LONGEST_LINE)

# Where a header holds several of these, the first is taken: a name is likelier to hold a comma than a tab.
_DELIMITERS = "\t;,|"
_QUOTED = re.compile('"[^"]*"|["\']')
# A file of one column has no delimiter to go by, so a comma in it is text. This is no character.
_NO_DELIMITER = "\uffff"
_SEARCHED_LINES, _SEARCHED_BYTES = 50, 1 << 20
_SNIFFED = 64 << 10
MOST_COLUMNS = 16_384


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    padded: bool = False  # a space follows each delimiter
    quoted: bool = True


@dataclass(frozen=True)
class _Candidate:
    number: int
    cells: list[str]
    dialect: _Dialect

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Table:
    def __init__(self, file: TextFile, template: Template | None, header_line: int | None = None) -> None:
        self._file = file
        found = _find_header(file, template, header_line)
        self.header_line, self._dialect = found.number, found.dialect
        self.header = [cell.strip() for cell in _trimmed(found.cells)]
        if len(self.header) > MOST_COLUMNS:
            raise BadInput(found.number, "too_wide", f"A table may have {MOST_COLUMNS} columns at most.")
        self._width = len(found.cells)
        self.template, self._places = find_columns(found.number, self.header, template)
        if self._dialect.delimiter == "\t":
            # Excel quotes a TSV's cells, and most programs leave quotation marks as text.
            try:
                for _ in self._records():
                    pass
            except BadInput:
                self._dialect = replace(self._dialect, quoted=False)
        # Columns with cells and no name are kept.
        if self._width > len(self.header):
            used = max((len(_trimmed(cells[: self._width])) for _, cells in self._records()), default=0)
            self.header += [""] * (used - len(self.header))

    @property
    def delimiter(self) -> str:
        return "," if self._dialect.delimiter == _NO_DELIMITER else self._dialect.delimiter

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells, as many as the header has. Empty rows are left out."""
        width = len(self.header)
        for number, cells in self._records():
            cells = _trimmed(cells, width)
            if len(cells) > width:
                cause = (
                    f"It has {len(cells)} cells and the header on line {self.header_line} has {width}. "
                    f"Put a cell that holds {self.delimiter!r} in double quotes, or name the last column."
                )
                raise BadInput(number, "ragged_row", cause)
            cells += [""] * (width - len(cells))
            repeated_header = width > 1 and all(
                a.strip() == b for a, b in zip(cells, self.header, strict=True)
            )
            if any(cell.strip() for cell in cells) and not repeated_header:
                yield number, cells

    def prompt(self, cells: list[str]) -> str:
        return self.template.fill(lambda field: cells[self._places[field]])

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        lines = (line for line in self._file.lines() if line[0] >= self.header_line)
        records = _parse(lines, self._dialect, self.header_line)
        next(records)
        return records


def _parse(
    lines: Iterable[tuple[int, str]], dialect: _Dialect, first: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (text + "\n" for _, text in lines),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.padded,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            cause = f"A cell is longer than {LONGEST_LINE >> 20} MB, or its double quote is never closed."
        elif "end of data" in str(error):
            cause = "A double quote that opens a cell is never closed."
        else:
            cause = (
                'Text follows the double quote that closes a cell. Inside a quoted cell, write "" for each ".'
            )
        raise BadInput(number, "invalid_quoting", cause) from None


def _trimmed(cells: list[str], least: int = 0) -> list[str]:
    end = len(cells)
    while end > least and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _sniff(line: str) -> _Dialect:
    """From one line, because a title above a table and the prose in its cells both mislead the Sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        # Without quotes, which its patterns can take minutes over.
        found = sniffer.sniff(_QUOTED.sub("x", line[:_SNIFFED]), _DELIMITERS)
    except csv.Error:
        return _Dialect(_NO_DELIMITER)
    return _Dialect(found.delimiter, found.skipinitialspace)


def _record(lines: Iterable[tuple[int, str]]) -> str:
    """The first line, and any more that a quoted cell runs on to."""
    record = ""
    for _, text in lines:
        record += text
        if record.count('"') % 2 == 0:
            break
    return record


def _candidates(file: TextFile, only: int | None) -> Iterator[_Candidate]:
    """Each of the first rows, as it reads if it is the header."""
    head: list[tuple[int, str]] = []
    size = 0
    for number, text in file.lines():
        if (head or text.strip()) and number >= (only or 0):
            head.append((number, text))
            size += len(text)
        if len(head) >= _SEARCHED_LINES or size > _SEARCHED_BYTES:
            break
    if not head:
        raise BadInput(None, "empty_file", f"The file has no line {only}." if only else "The file is empty.")
    hint = re.fullmatch(r'"?sep=([^"])"?[,;\t]*', head[0][1])  # Excel's own
    lines = deque(head[1:] if hint else head)
    while lines and only in (None, lines[0][0]):
        number, text = lines[0]
        dialect = _Dialect(hint[1], f"{hint[1]} " in text) if hint else _sniff(_record(lines))
        cells: list[str] = []
        # A title may hold any quotation marks, so a line that cannot be read is passed over.
        with suppress(BadInput):
            _, cells = next(_parse(lines, dialect, number))
        if (candidate := _Candidate(number, cells, dialect)).width:
            yield candidate
        for _ in range(1 + "".join(cells).count("\n")):
            lines.popleft()


def _find_header(file: TextFile, template: Template | None, only: int | None) -> _Candidate:
    candidates = list(_candidates(file, only))
    if not candidates:
        raise BadInput(only, "missing_header", "There is no header row.")
    wanted = {fold(field) for field in template.fields} if template else None
    matching = [
        each
        for each in candidates
        if (wanted <= set(map(fold, each.cells)) if wanted else usual_columns(each.cells))
    ]
    if not matching:
        likely = next((each for each in candidates if each.width > 1), candidates[0])
        sought = listed(template.fields) if template else "a prompt column"
        cause = (
            f"No header row names {sought}; line {likely.number} has {listed(likely.cells)}. Name the column "
            "with --column or --template, or give --format text if each line is a prompt. If the cells are "
            "split at the wrong character, name the right one on a first line such as `sep=,`."
        )
        raise BadInput(None, "missing_column", cause)
    first = matching[0]
    # A title may be the very word that is sought, and so may a cell.
    rival = next((each for each in matching if each.width > first.width and _outranks(each, first)), None)
    if rival:
        cause = f"Line {first.number} and line {rival.number} both look like the header. Give --header-line."
        raise BadInput(None, "ambiguous_header", cause)
    return first


def _outranks(later: _Candidate, first: _Candidate) -> bool:
    return first.width == 1 or len(later.cells) > len(first.cells)

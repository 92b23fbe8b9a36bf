"""A job's event log, and the frames that carry it to gateways.

An entry is one line: its kind, a checksum of eight hex digits, a note, a space and JSON. The checksum covers
every entry so far, so a gateway can tell whether a log still begins with what it has sent.

  c  a chunk of a chat or text completion, without its id, object, created and model, which the gateway adds.
     The note is its token ids ("=1,2"), or their count.
  u  the chunk that holds the usage, likewise; always the last
  n  an event of /v1/responses or /v1/messages; the note is its name
  w  the whole answer

A frame is a line "JOB OFFSET COUNT" and then COUNT entries. A COUNT of 0 only tells the log's length;
with -1, the record of the ended job follows.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tasks.engine import Json

CHUNK, USAGE, NAMED, WHOLE = b"c", b"u", b"n", b"w"
START = b"00000000"
ENDED = -1


class Entry(NamedTuple):
    kind: bytes
    note: bytes
    data: bytes

    def json(self) -> Json:
        return msgspec.json.decode(self.data, type=Json)


class Frame(NamedTuple):
    offset: int
    size: int
    lines: list[bytes]


def checksum(line: bytes) -> bytes:
    return line[1:9]


def _chain(previous: bytes, data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data, int(previous, 16))


def write_entry(previous: bytes, kind: bytes, note: bytes, data: Json) -> bytes:
    text = msgspec.json.encode(data)
    return b"%b%b%b %b" % (kind, _chain(previous, text), note, text)


def read_entry(line: bytes) -> Entry:
    space = line.index(b" ")
    return Entry(line[:1], line[9:space], line[space + 1 :])


def follows(previous: bytes, line: bytes, entry: Entry) -> bool:
    return _chain(previous, entry.data) == checksum(line)


def read_frames(message: bytes) -> Iterator[tuple[str, Frame]]:
    lines, at = message.split(b"\n"), 0
    while at < len(lines):
        name, offset, count = lines[at].split()
        size = int(count)
        end = at + 1 + abs(size)
        yield name.decode(), Frame(int(offset), size, lines[at + 1 : end])
        at = end

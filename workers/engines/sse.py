"""Reading server-sent events as their bytes arrive."""

from collections.abc import Callable, Iterator

from tasks.engine import Fault

MAX_EVENT = 32 << 20


def read_events(read: Callable[[], bytes]) -> Iterator[tuple[str | None, bytes]]:
    """Each event's name and data. `read` returns what has arrived, and nothing at the end."""
    name: str | None = None
    data: list[bytes] = []
    size = 0
    for line in read_lines(read):
        if not line:
            if data:
                yield name, data[0] if len(data) == 1 else b"\n".join(data)
            name, data, size = None, [], 0
        elif line.startswith(b"data:"):
            data.append(line[5:].strip())
            size += len(line)
            if size > MAX_EVENT:
                raise _too_large()
        elif line.startswith(b"event:"):
            name = line[6:].strip().decode(errors="replace")


def read_lines(read: Callable[[], bytes]) -> Iterator[bytes]:
    partial = bytearray()
    while block := read():
        *lines, rest = block.split(b"\n")
        if partial and lines:
            lines[0] = bytes(partial) + lines[0]
            partial.clear()
        for line in lines:
            yield line.rstrip(b"\r")
        partial += rest
        if len(partial) > MAX_EVENT:
            raise _too_large()
    # Some servers end without the last blank line. An event that was cut short then fails to parse.
    yield bytes(partial).rstrip(b"\r")
    yield b""


def _too_large() -> Fault:
    return Fault(f"The engine sent an event larger than {MAX_EVENT >> 20} MiB.")

"""The records of files and batches. Times are Redis's, in milliseconds."""

from typing import Literal

from app.intake.callers import Caller
from tasks.queue.apikeys import ApiKey
from tasks.queue.records import Record, Usage

BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled"
]


class File(Record):
    id: str
    owner: str
    filename: str
    purpose: Literal["batch", "batch_output"]
    created: int = 0
    expires: int = 0
    size: int = 0
    stored: int = 0  # bytes after compression
    chunks: int = 0


class Problem(Record):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Batch(Record, kw_only=True):
    id: str
    owner: str
    endpoint: str
    input: File
    output: File  # these two become files that can be read when the batch ends
    failures: File
    completion_window: str
    lifetime: int
    keep: int  # how long the batch and its output stay after its end
    key: ApiKey | None = None
    key_digest: str | None = None
    guest: bool = False
    metadata: str | None = None  # JSON
    webhook_url: str | None = None

    # Set by scripts.
    status: BatchStatus = "validating"
    step: int = 0  # the runner's writes so far; one that names another number is refused
    created: int = 0
    deadline: int = 0
    started: int | None = None
    finalizing: int | None = None
    cancelling: int | None = None
    ended: int | None = None
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: Usage | None = None
    waiting: str | None = None  # why no more lines enter the queue
    problems: tuple[Problem, ...] = ()

    @property
    def caller(self) -> Caller:
        """Who started it."""
        return Caller(self.key, self.key_digest, self.guest)

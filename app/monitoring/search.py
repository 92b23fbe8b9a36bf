"""Finding jobs. Each list has an index of its own, and one page looks at a bounded number of records."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from tasks.queue import jobs
from tasks.queue.fleet import list_nodes
from tasks.queue.jobs import History
from tasks.queue.models import list_models
from tasks.queue.records import Job
from tasks.redis.store import Store

LISTS = ("all", "queued", "running", "completed", "cancelled", "slow", "failed", "batch")
MOST_SCANNED = 2000
_PAGE = 100
_HISTORIES: dict[str, History] = {"slow": "slow", "failed": "failed", "batch": "batch"}

# A job, and the cursor from which the jobs after it are found.
Placed = Iterator[tuple[int, Job]]


@dataclass(frozen=True)
class Query:
    show: str = "all"
    model: str | None = None
    key: str | None = None  # its id
    node: str | None = None  # its name
    after: int = 0

    def matches(self, job: Job) -> bool:
        nodes = (name for each in job.all_attempts for name in (each.node_name, each.prefill_name))
        return (
            (self.show in ("all", *_HISTORIES) or job.status == self.show)
            and self.model in (None, job.model)
            and self.key in (None, job.owner)
            and (self.node is None or self.node in nodes)
        )


def find_jobs(store: Store, query: Query, limit: int) -> tuple[list[Job], int | None]:
    """One page, and the `after` of the next. A page may be short and still have a next."""
    found: list[Job] = []
    cursor = None
    for scanned, (place, job) in enumerate(_source(store, query)):
        wanted = query.matches(job)
        if scanned == MOST_SCANNED or (wanted and len(found) == limit):
            return found, cursor
        cursor = place
        if wanted:
            found.append(job)
    return found, None


def _source(store: Store, query: Query) -> Placed:
    if query.show == "queued":
        return _queued(store, query)
    if query.show == "running":
        return _running(store, query)
    if query.show in _HISTORIES:
        return _ended(store, _HISTORIES[query.show], query.after)
    return _newest(store, query)


def _newest(store: Store, query: Query) -> Placed:
    before = query.after or None
    while page := jobs.list_jobs(store, query.key, _PAGE, before):
        yield from ((job.seq, job) for job in page)
        before = page[-1].seq


def _queued(store: Store, query: Query) -> Placed:
    """Oldest first, across the models."""
    names = [query.model] if query.model else [model.id for model in list_models(store)]
    after = query.after
    while names:
        ranges = [("ZRANGE", store.key("line", name), f"({after}", "+inf", "BYSCORE") for name in names]
        lines = store.execute(*((*each, "LIMIT", 0, _PAGE, "WITHSCORES") for each in ranges))
        page = sorted((int(float(line[at + 1])), line[at]) for line in lines for at in range(0, len(line), 2))
        if not (page := page[:_PAGE]):
            return
        found = jobs.get_jobs(store, [job_id.decode() for _, job_id in page])
        yield from ((number, job) for (number, _), job in zip(page, found, strict=True) if job)
        after, names = page[-1][0], [name for name, line in zip(names, lines, strict=True) if line]


def _running(store: Store, query: Query) -> Placed:
    if query.node or query.model:
        nodes = [
            node.id
            for node in list_nodes(store)
            if query.node in (None, node.spec.name) and query.model in (None, *node.spec.models)
        ]
    else:
        nodes = sorted(each.decode() for each in store.redis.hkeys(store.key("nodes")))
    lives = store.execute(*(("HKEYS", store.key("live", node)) for node in nodes)) if nodes else []
    # A split job is on two nodes.
    ids = list(dict.fromkeys(each.decode() for live in lives for each in sorted(live)))
    for start in range(query.after, len(ids), _PAGE):
        page = jobs.get_jobs(store, ids[start : start + _PAGE])
        yield from ((place, job) for place, job in enumerate(page, start + 1) if job)


def _ended(store: Store, name: History, after: int) -> Placed:
    for start in count(after, _PAGE):
        if not (page := jobs.history(store, name, _PAGE, start)):
            return
        yield from enumerate(page, start + 1)

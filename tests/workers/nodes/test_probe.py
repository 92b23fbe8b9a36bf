import time

from tasks.engine import EngineError
from workers.nodes.actors import probe_failure
from workers.nodes.node import LocalNode


class SickEngine:
    def health(self):
        raise EngineError("too slow")


def test_progress_counts_as_life():
    node = LocalNode(SickEngine(), suspect_engine=None)
    assert probe_failure(node) == "too slow"
    node.progress_at = time.monotonic()
    assert [probe_failure(node), probe_failure(node)] == [None, "too slow"]

from contextlib import closing
from unittest import mock

import gevent.event
import pytest

from tasks.engine import Fault, Unreachable
from tasks.queue.added_engines import AddedEngine
from workers.nodes import engine_monitor
from workers.nodes.describe import Placement
from workers.settings import WorkerSettings


@pytest.mark.parametrize(
    ("url", "error", "revivals", "level"),
    [
        ("", Unreachable("loading"), 0, "info"),
        ("", Fault("broken"), 0, "warning"),
        ("", Unreachable("loading"), 1, "warning"),
        ("http://127.0.0.1:1", Unreachable("loading"), 0, "warning"),
    ],
    ids=["starting", "failing", "restarting", "not its own"],
)
def test_failed_discovery_warns_unless_the_workers_own_engine_is_starting(
    monkeypatch, url, error, revivals, level
):
    def discover():
        asked.set()
        raise error

    asked = gevent.event.Event()
    monkeypatch.setattr(engine_monitor, "log", log := mock.Mock())
    engine, placement = mock.Mock(discover=discover), Placement(AddedEngine(url=url), "a", "a")
    with closing(engine_monitor.EngineMonitor(engine, placement, WorkerSettings(), lambda: None)) as subject:
        subject.revivals = revivals
        assert asked.wait(60)
    assert [(name, *args, fields["reason"]) for name, args, fields in log.method_calls] == [
        (level, "engine.not_ready", str(error))
    ]

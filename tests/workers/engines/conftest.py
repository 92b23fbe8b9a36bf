from contextlib import ExitStack, closing

import pytest

from tasks.engine import EngineSpec
from tests.sim import Sim
from tests.workers.engines.gguf_model import write_gguf
from workers.engines.factory import open_engine


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture(scope="module")
def web(cluster):
    return cluster.web(admin_key="an-admin-key-for-tests")


@pytest.fixture(scope="package")
def gguf(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("model") / "smol.gguf")
    yield path
    path.unlink()


@pytest.fixture(scope="package")
def started_sims():
    started = {}
    yield started
    for sim in started.values():
        sim.kill()


@pytest.fixture
def sims(started_sims):
    """`sims(dialect, role)` is a simulated engine as good as new, whose process the tests share."""

    def get(dialect="openai", role="mixed", name="", **options):
        if (key := (dialect, role, name)) not in started_sims:
            started_sims[key] = Sim(dialect=dialect, role=role, name=name)
        sim = started_sims[key]
        sim.reset()
        sim.configure(**options)
        return sim

    return get


@pytest.fixture
def connect():
    """`connect(url, **spec)` is an engine that has been discovered, and what it said is in `.found`."""
    with ExitStack() as stack:

        def connect(url, **spec):
            engine = stack.enter_context(closing(open_engine(EngineSpec(url, **spec))))
            engine.found = engine.discover()
            return engine

        yield connect

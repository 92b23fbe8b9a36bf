import pytest

from tests.app.batches.support import ended
from tests.cluster import PATIENT, Cluster
from tests.conftest import own_namespace


@pytest.fixture(scope="package")
def stack(redis_server, tmp_path_factory):
    """A gateway, a clock with a window of 8 lines, and a worker with 2 slots."""
    with Cluster(own_namespace(redis_server), tmp_path_factory.mktemp("batches"), **PATIENT) as cluster:
        web = cluster.web(wait=False, admin_key="admin", max_body=1 << 20)
        cluster.clock(batch_window=8, max_body=1 << 20)
        sim = cluster.sim(slots=2, dialect="vllm")
        cluster.worker(sim, slots=2)
        yield cluster, web.wait(), sim


@pytest.fixture
def web(stack, sim):
    """A test leaves no batch or process running."""
    cluster, web, _ = stack
    with cluster.scope():
        yield web
    for batch_id in cluster.store.redis.smembers(cluster.store.key("unfinished")):
        web.post(f"/v1/batches/{batch_id.decode()}/cancel")
        ended(web, batch_id.decode())


@pytest.fixture
def sim(stack):
    stack[2].reset()
    return stack[2]

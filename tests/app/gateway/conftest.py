import pytest


@pytest.fixture(scope="module")
def stack(shared_cluster):
    web = shared_cluster.web(wait=False, max_body=1 << 20)
    sim = shared_cluster.sim(slots=4)
    shared_cluster.worker(sim, name="a", slots=4)
    return web.wait(), sim


@pytest.fixture
def web(stack):
    return stack[0]


@pytest.fixture
def sim(stack):
    yield stack[1]
    stack[1].reset()

import anthropic
import pytest

from tests.streams import STEADY
from tests.support import until

CHAT_ONLY = {"dialect": "llamacpp", "endpoints": "chat", "reasoning": 6, "context": 100_000}


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture(scope="module")
def stack(cluster):
    webs = [cluster.web(wait=False, admin_key="an-admin-key-for-tests", keepalive=0.2) for _ in range(2)]
    sim = cluster.sim(**CHAT_ONLY)
    cluster.worker(sim, name="engine", **STEADY)
    return [web.wait() for web in webs], sim


@pytest.fixture
def web(stack, sim):
    return stack[0][0]


@pytest.fixture
def other_web(stack):
    return stack[0][1]


@pytest.fixture
def sim(stack, cluster):
    yield stack[1]
    stack[1].reset()
    until(lambda: not any(node.running for node in cluster.nodes()))


@pytest.fixture
def claude(web):
    with anthropic.Anthropic(base_url=web.url, api_key=web.key, max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture
def gpt(web):
    with web.openai() as client:
        yield client

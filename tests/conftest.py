import secrets

import pytest

from tasks.settings import RedisSettings
from tests.redis_server import RedisServer


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_settings(redis_server):
    """The shared Redis, under a namespace of this test's own."""
    return RedisSettings(redis_url=redis_server.url, namespace=f"t{secrets.token_hex(4)}")

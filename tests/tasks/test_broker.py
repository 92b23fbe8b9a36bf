"""Dramatiq takes any error but a ConnectionError for a crash."""

from contextlib import closing

import pytest
import redis

from tasks.broker import ChoreBroker
from tasks.redis.store import Store
from tasks.runtime.settings import RedisSettings
from tests.redis_server import RedisServer


def test_a_frozen_redis_is_an_outage_to_each_of_dramatiqs_scripts(tmp_path):
    with (
        RedisServer(tmp_path) as server,
        closing(Store(RedisSettings(redis_url=server.url, redis_timeout=0.1))) as store,
    ):
        scripts = ChoreBroker(store).scripts
        assert len(scripts) > 1
        server.client.client_pause(60_000)
        for script in scripts.values():
            with pytest.raises(redis.ConnectionError):
                script()

"""Data of layout 1 opens whole.

layout1.json is every key of a Redis that a gateway and a worker of inferq 0.1.0 were using, with what that
gateway served for the ended jobs.
"""

import json
import re
from pathlib import Path

from tests.sim import answer
from tests.streams import content, outcomes


def restore(store, text):
    """As if it had been saved a moment ago: its times, which have 13 digits, are moved on."""
    saved = json.loads(text)
    moved_by = store.now() - saved["at"]
    keys = re.sub(r"\b\d{13}\b", lambda time: str(int(time[0]) + moved_by), json.dumps(saved["keys"]))
    for name, (kind, ttl, value) in json.loads(keys).items():
        key = store.key(name)
        match kind:
            case "string":
                store.redis.set(key, value)
            case "list":
                store.redis.rpush(key, *value)
            case "hash":
                store.redis.hset(key, mapping=value)
            case "zset":
                store.redis.zadd(key, value)
        if ttl > 0:
            store.redis.pexpire(key, ttl)
    return saved["jobs"], saved["served"]


def timeless(value):
    return re.sub(r'"created": ?\d+', "", json.dumps(value).replace("\\", ""))


def test_waiting_running_and_ended_jobs_of_the_earlier_layout_are_taken_over(cluster):
    store = cluster.store
    jobs, served = restore(store, Path(__file__).with_name("layout1.json").read_text())
    assert store.redis.get(store.key("layout")) == b"1"
    web, sim = cluster.web(wait=False), cluster.sim(dialect="vllm")
    cluster.worker(sim)
    web.wait()

    assert store.redis.get(store.key("layout")) == b"2"
    for name, before in served.items():
        url = f"/v1/jobs/{jobs[name]}"
        after = {"result": web.get(url).json()["result"], "events": web.get(f"{url}/events").text}
        assert timeless(after) == timeless(before)
    assert content(web.result(jobs["waiting"])) == answer("Not yet")
    assert content(web.result(jobs["running"])) == answer("Halfway", 12)
    assert outcomes(cluster, jobs["running"]) == ["node_lost", "completed"]
    assert not cluster.job(jobs["running"]).attempts[-1].restarted
    assert not store.redis.exists(store.key("held"))

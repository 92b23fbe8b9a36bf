"""A batch outlives every process, and the chores process lives exactly as long as its clock."""

import psutil

from tasks.queue.fleet import forget_node
from tasks.runtime.settings import RedisSettings
from tests.app.batches.support import content, ended, line, results, show, start
from tests.cluster import PATIENT, Cluster
from tests.redis_server import RedisServer
from tests.sim import answer
from tests.support import children_of, until


def chores_of(clock):
    def alive():
        return [each for each in children_of(clock.process.pid) if not gone(each)]

    return until(alive)[0]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_batch_survives_its_runner_clock_gateway_worker_and_redis(tmp_path):
    count, settings = 300, {"batch_window": 8, "batch_lease": 0.5, **PATIENT}
    # These fill every slot, so each failure comes at the same point on any machine.
    held = (*range(100, 104), *range(200, 204))
    with (
        # While a slow disk syncs, Redis holds writes back, and a kill would lose them.
        RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "no") as redis,
        Cluster(RedisSettings(redis_url=redis.url), tmp_path, **settings) as cluster,
    ):
        web, sim = cluster.web(wait=False), cluster.sim(slots=4, dialect="vllm")
        worker = cluster.worker(sim, slots=4)
        batch_id = start(web.wait(), [line(i, sim={"hold": 1} if i in held else {}) for i in range(count)])
        assert "inferq clock" in show(web, batch_id)["waiting"]
        clock = cluster.clock()

        until(lambda: sim.stats()["held"] == 4)
        first = chores_of(clock)
        first.kill()
        until(lambda: gone(first))
        sim.release()
        until(lambda: show(web, batch_id)["request_counts"]["completed"] == 200 and sim.stats()["held"] == 4)
        assert sim.stats()["seen"] == 204
        second = chores_of(clock)
        name = f"inferq:inferq:{second.pid}"
        assert until(lambda: sum(each["name"] == name for each in redis.client.client_list())) <= 4

        clock.process.kill()  # the clock alone, not its group
        until(lambda: gone(second))
        clock.kill()
        for process in (web, worker):
            process.kill()
        redis.kill()
        redis.start()
        forget_node(cluster.store, *cluster.nodes())  # as a less patient cluster would
        for process in (clock, web, worker):
            process.start()
        web.wait()
        until(lambda: sim.release() or show(web, batch_id).get("status") == "completed", timeout=120)

        good, bad = results(web, ended(web, batch_id))
        assert (sorted(int(each["custom_id"]) for each in good), bad) == (list(range(count)), [])
        assert all(content(each) == answer(f"prompt {each['custom_id']}", 3) for each in good)
        last = chores_of(clock)
        assert (clock.stop(), gone(last)) == (0, True)

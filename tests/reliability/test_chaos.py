"""Faults under load, with every token compared."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from bench.chaos.client import Stream
from bench.chaos.fleet import SETTINGS, Fleet
from bench.chaos.run import Plan, run
from tasks import stats
from tests.cluster import Cluster


def test_a_short_chaos_run(tmp_path):
    outcome = run(Plan(streams=200, clients=32, fault_every=0.3, longest_freeze=1.0, seed=5), tmp_path)
    assert (outcome.problems, outcome.verdicts) == ([], {"exact": 200})
    assert outcome.faults


def test_a_rolling_restart_under_load_fails_no_job(redis_server, redis_settings, tmp_path):
    numbers, restarted = itertools.count(), threading.Event()
    with Cluster(redis_settings, tmp_path, **SETTINGS) as cluster, ThreadPoolExecutor(12) as pool:
        fleet = Fleet(cluster, redis_server, redis_server.url, split=None, token_delay=0.05)

        def client():
            while not restarted.is_set():
                number = next(numbers)
                Stream(number, random.Random(number), fleet.ports, patience=60).run()

        clients = [pool.submit(client) for _ in range(12)]
        try:
            for target in fleet.targets:
                if "SIGTERM" in target.faults:
                    target.faults["SIGTERM"](0)
        finally:
            restarted.set()
        for each in clients:
            each.result()
        (model,) = stats.model_stats(cluster.store)
        assert model.totals.arrivals == model.totals.completed == next(numbers)
        assert cluster.counts()["interruptions"]
        assert not fleet.problems

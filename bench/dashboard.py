"""What each page costs with a small fleet and with a large one. The scripts are real; the nodes are played.

python -m bench.dashboard
"""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from app.monitoring.rollups import sample
from bench.scale import SIZES, Fleet
from tests.cluster import Cluster
from tests.redis_server import RedisServer

PATHS = (
    *("/", "/admin", "/admin?span=24h", "/admin/nodes", "/admin/jobs", "/admin/jobs?show=queued"),
    *("/admin/jobs?show=running", "/admin/jobs?node=none", "/admin/slow", "/admin/keys", "/admin/scaling"),
    *("/admin/models", "/metrics"),
)
REPEATS, ENDED_JOBS = 10, 2000


def measure(nodes, waiting):
    """For each path: the median ms of a request, the ms of CPU in the gateway and in Redis, and its kB."""
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as server,
        closing(Fleet(server, nodes, waiting)) as fleet,
        Cluster(fleet.store.settings, Path(folder)) as cluster,
    ):
        for node in fleet.rng.choices(list(fleet.attempts), k=ENDED_JOBS):
            fleet.one_job(node)
        sample(fleet.store)
        web = cluster.web()
        (process,) = psutil.Process(web.process.pid).children()

        def cost(path):
            web.get(path).raise_for_status()
            walls, before = [], sum(process.cpu_times()[:2])

            def fetch(_):
                began = time.monotonic()
                web.get(path).raise_for_status()
                walls.append(time.monotonic() - began)

            redis_ms = fleet.cpu_ms(fetch, range(REPEATS))
            web_ms = (sum(process.cpu_times()[:2]) - before) * 1000 / REPEATS
            return statistics.median(walls) * 1000, web_ms, redis_ms, len(web.get(path).content) / 1000

        return fleet.name, {path: cost(path) for path in PATHS}


def main():
    for name, costs in [measure(*size) for size in SIZES]:
        print(f"\n{name:<30} {'wall ms':>8} {'web CPU':>8} {'Redis':>8} {'kB':>8}")
        for path, figures in costs.items():
            print(f"{path:<30}", *(f"{each:8.1f}" for each in figures))


if __name__ == "__main__":
    main()

"""A gateway, a clock, a scaler and its local workers, as real processes."""

import psutil
import requests

from app.scaling import models, storage
from app.scaling.by_hand import set_counts
from app.scaling.declaration import parse_spec
from app.scaling.settings import EtcdSettings
from app.scaling.status import overview
from app.scaling.storage import ModelPlan
from tasks.runtime.errors import EXIT_SETUP
from tests.app.scaling.heroku_api import TOKEN, HerokuApi
from tests.app.scaling.support import join
from tests.cluster import sse_events, text_of
from tests.sim import answer, engine_cmd
from tests.support import children_of, until

QUICK = {"plan_interval": 0.1, "plan_window": 1, "idle_timeout": 1}


def pool(cluster):
    return overview(cluster.store).models[0].pools[0]


def engine_url(worker):
    words = (word for child in worker.children(recursive=True) for word in child.cmdline())
    return "http://127.0.0.1:" + [word for word in words if word.startswith("--port=")][-1].removeprefix(
        "--port="
    )


def test_sleep_wake_grow_and_shrink_without_breaking_a_stream(cluster, etcd_server):
    etcd = {"etcd_url": etcd_server.url, "etcd_timeout": 30}
    web, clock = cluster.web(wait=False), cluster.clock(**QUICK, **etcd)
    scaler = cluster.start("scaler", provider="local", drain_timeout=600, stall_timeout=600, **etcd)
    # Targets that a loaded machine cannot miss, so that only the jobs decide the count.
    targets = ["--first-token-target=100", "--between-token-target=100"]
    added = cluster.run(
        "models", "add", "sim", "--max=2", "--slots=1", "--engine-cmd", engine_cmd(), *targets
    )
    assert added.returncode == 0, added.stderr
    until(lambda: pool(cluster).desired == 0)
    assert [model["id"] for model in web.wait().get("/v1/models").json()["data"]] == ["sim"]
    assert cluster.nodes() == []

    # Each stream stops after three tokens, and keeps its worker's only slot.
    streams = [sse_events(web.chat(text, stream=True, max_tokens=10, sim={"hold": 3})) for text in "ab"]
    begun = [[next(stream)] for stream in streams]
    until(lambda: [node.running for node in cluster.nodes()] == [1, 1])
    workers = [psutil.Process(node.info.pid) for node in cluster.nodes()]

    assert web.request("PUT", "/admin/api/scaling/sim", json={"counts": {"mixed": 1}}).status_code == 202
    until(lambda: pool(cluster).draining == 1)
    for url in map(engine_url, workers):
        until(lambda url=url: requests.get(f"{url}/sim/stats").json()["held"])
        requests.post(f"{url}/sim/control", json={"release": True})
    for text, first, rest in zip("ab", begun, streams, strict=True):
        events = [*first, *rest]
        assert (text_of(events), events[-1]) == (answer(text, 10), "[DONE]")
    assert cluster.counts()["interruptions"] == 0

    assert cluster.run("scale", "--workers=1", "--wait=60", **etcd).stdout == "Decision 3 is carried out.\n"
    # Released while the streams still count as load, the pool would first grow again.
    until(
        lambda: storage.get_all(cluster.store, "plans", ModelPlan)["sim"].memories["mixed"].needs[-1][1] == 0
    )
    models.unpin(cluster.store, "sim")
    until(lambda: pool(cluster).desired == 0 and not any(worker.is_running() for worker in workers))
    assert [entry.counts["mixed"] for entry in reversed(storage.decisions(cluster.store))] == [0, 1, 2, 1, 0]
    assert storage.decisions(cluster.store)[0].reason == "no job for 1 s"
    assert "duty.failed" not in clock.log
    assert scaler.stop() == 0


def test_a_first_worker_names_the_model_and_stops_with_its_scaler(cluster):
    models.declare_local(cluster.store, EtcdSettings(), None, {"mixed": (1, 2)})
    scaler = cluster.start("scaler", provider="local", engine_cmd=engine_cmd(model="told"))
    assert until(lambda: models.local_model(cluster.store)) == "told"
    family = children_of(scaler.process.pid)
    assert "carried out" in set_counts(cluster.store, EtcdSettings(), "told", {"mixed": 1}, 60)
    assert [node.info.pid for node in cluster.nodes()] == [each.pid for each in family]
    assert scaler.stop() == 0
    assert not family[0].is_running()


def test_the_scaler_gives_up_when_that_worker_cannot_start(cluster):
    models.declare_local(cluster.store, EtcdSettings(), None, {"mixed": (0, 1)})
    ended = cluster.run("scaler", provider="local", slots="many")
    assert ended.returncode == EXIT_SETUP
    assert "INFERQ_SLOTS must be" in ended.stderr


def test_of_two_scalers_on_heroku_one_leads_and_the_other_takes_over(cluster):
    with HerokuApi(worker=0) as heroku:
        settings = {
            "heroku_url": heroku.url,
            "heroku_app": "demo",
            "heroku_api_key": TOKEN,
            "scaler_interval": 0.1,
        }
        models.declare(cluster.store, "sim", parse_spec({"pools": {"mixed": {"max": 2}}}))
        first = cluster.start("scaler", **settings)
        until(lambda: "scaler.leading" in first.log)
        second = cluster.start("scaler", **settings)
        until(lambda: "scaler.standing_by" in second.log)
        assert first.stop() == 0
        set_counts(cluster.store, EtcdSettings(), "sim", {"mixed": 1}, None)
        until(lambda: heroku.formation["worker"] == 1)
        assert "scaler.acknowledged" not in second.log
        join(cluster.store, "worker.1", "sim")
        until(lambda: "scaler.acknowledged" in second.log)
    assert TOKEN not in first.log + second.log

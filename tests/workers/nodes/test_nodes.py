import signal

from tasks.runtime.errors import EXIT_SETUP
from tests.cluster import FRAIL, sse_events, text_of
from tests.sim import answer
from tests.support import free_port, until


def test_another_bridge_adopts_the_engine_of_one_that_died(cluster):
    bridges = {name: cluster.worker(name=name, bridge=True, wait=False, **FRAIL) for name in ("one", "two")}
    sim, web = cluster.sim(dialect="vllm"), cluster.web()
    location = web.post("/workers", json={"url": sim.url}).json()["location"]
    until(lambda: web.get(location).json()["is_healthy"])
    events = sse_events(web.chat(max_tokens=8, stream=True, sim={"hold": 3}))
    bridges.pop(web.get(location).json()["worker"]).kill()
    assert text_of(events) == answer("Hello", 8)
    assert [entry["worker"] for entry in web.get("/workers").json()["workers"]] == list(bridges)


def test_one_worker_hosts_several_engines_and_an_engine_several_models(cluster):
    web = cluster.web(wait=False)
    first, second = cluster.sim(dialect="ollama", model="a:1b,b:2b"), cluster.sim(dialect="llamacpp", slots=3)
    worker = cluster.worker(first, second, name="box", label=["rack=7"])
    assert [model.id for model in web.wait().openai().models.list()] == ["a:1b", "b:2b", "sim"]
    assert (cluster.node(second.url).spec.slots, cluster.node(second.url).info.labels["rack"]) == (3, "7")
    assert web.chat(model="b:2b").ok

    web.request("PATCH", f"/workers/{first.url}", json={"priority": 1})
    until(lambda: cluster.node(first.url).info.priority == 1)
    web.request("DELETE", f"/workers/{first.url}")
    until(lambda: cluster.node(first.url) is None)
    assert web.chat().ok
    drained = cluster.run("drain", "box", "--wait")
    assert (drained.returncode, cluster.nodes(), worker.process.wait(60)) == (0, [], 0)
    assert "There is no worker 'box'" in cluster.run("drain", "box").stderr


def test_the_limit_follows_the_engines_own_queue(cluster):
    sim = cluster.sim(dialect="sglang", slots=8)
    cluster.worker(sim, name="a", load_interval=0.05)
    sim.configure(extra_waiting=3)
    until(lambda: cluster.node("a").free == 1)
    assert cluster.node("a").readings.waiting == 3
    sim.configure(extra_waiting=0)
    until(lambda: cluster.node("a").free == 8)


def test_probes_pass_with_every_slot_busy_and_prove_engine_and_consumer(cluster):
    web = cluster.web(wait=False)
    cluster.clock(health_interval=0.05, health_timeout=1, health_failures=2)
    sim = cluster.sim(dialect="vllm")
    worker = cluster.worker(sim, name="a", slots=1)
    sim.hold(after=1)
    job = web.wait().submit()
    until(lambda: sim.stats()["held"])

    sim.configure(health_status=500)
    until(lambda: cluster.node("a").state in ("unhealthy", "down"))
    sim.configure(health_status=200)
    until(lambda: cluster.node("a").state == "ready")
    worker.signal(signal.SIGSTOP)
    until(lambda: cluster.node("a").unhealthy == "a probe got no answer in time")
    worker.signal(signal.SIGCONT)
    until(lambda: cluster.node("a").state == "ready")
    sim.release()
    assert [attempt["outcome"] for attempt in web.result(job)["attempts"]] == ["completed"]


def test_client_errors_and_back_pressure_leave_the_breaker_closed(cluster):
    web = cluster.web(wait=False)
    sim = cluster.sim()
    cluster.worker(sim, name="a", breaker_failures=2, breaker_open=600)
    sim.fault("status", status=400, times=20)
    assert {web.wait().chat().status_code for _ in range(20)} == {400}
    for status in (429, 503):
        sim.fault("status", status=status, times=3, retry_after=0)
        assert web.chat().ok
    assert cluster.node("a").breaker == "closed"
    sim.fault("status", status=500, times=None)
    job = web.submit()
    until(lambda: cluster.node("a").breaker == "open")
    assert "A scripted failure" in cluster.node("a").trouble
    assert cluster.job(job).status == "queued"


def test_start_up_mistakes_are_one_sentence(cluster):
    absent, plain = f"http://127.0.0.1:{free_port()}", cluster.sim()
    for flags, cause in [
        (["--engine", absent, "--engine", plain.url, "--engine-wait", "1"], absent),
        (["--engine", plain.url, "--dp-aware"], "names no data-parallel size"),
        (["--engine", "gpu1:8000"], "must start with http://"),
        (["--engine", plain.url, "--slots", "many"], "--slots must be a whole number"),
    ]:
        done = cluster.run("worker", *flags)
        assert (done.returncode, "Traceback" in done.stderr) == (EXIT_SETUP, False), done.stderr
        assert cause in done.stderr.splitlines()[-1]
    assert cluster.nodes() == []

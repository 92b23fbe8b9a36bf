import pytest

from tests.cluster import sse_events, text_of
from tests.sim import answer
from tests.sim.scheduler import byte_tokenizer
from tests.support import free_port, until


@pytest.fixture(scope="module")
def web(shared_cluster):
    return shared_cluster.web(admin_key="admin-secret")


@pytest.fixture(scope="module")
def bridge(shared_cluster):
    return shared_cluster.worker(name="bridge", bridge=True, wait=False, heartbeat=0.2)


@pytest.fixture
def add(web, bridge):
    """Adds an engine and waits until it is healthy; afterwards the fleet is emptied."""

    def add(sim, **fields):
        response = web.post("/workers", json={"url": sim.url, **fields})
        assert response.status_code == 202, response.text
        until(lambda: web.get(response.json()["location"]).json()["is_healthy"])
        return response.json()["location"]

    yield add
    for entry in web.get("/workers").json()["workers"]:
        web.request("DELETE", f"/workers/{entry['id']}")
    until(lambda: web.get("/workers").json()["total"] == 0)


def test_an_added_engine_is_adopted_described_and_used(shared_cluster, web, bridge, add):
    sim = shared_cluster.sim(dialect="vllm", api_key="engine-secret")
    fields = {
        "api_key": "engine-secret",
        "labels": {"version": "mine"},
        "priority": 7,
        "tool_parser": "hermes",
    }
    location = add(sim, model_id="named", policy="round_robin", **fields)
    entry = web.get(location).json()
    assert (entry["url"], entry["runtime_type"], entry["model_id"]) == (sim.url, "vllm", "named")
    assert (entry["labels"]["version"], entry["labels"]["tool_parser"], entry["priority"]) == (
        "mine",
        "hermes",
        7,
    )
    assert web.get(f"/workers/{sim.url}").json()["id"] == entry["id"]

    response = web.chat(model="named", max_tokens=3)
    assert (response.json()["model"], sim.requests()[-1]["body"]["model"]) == ("named", "sim")
    assert web.result(response.headers["x-request-id"])["attempts"][0]["reason"].startswith("round_robin")
    listing = web.get("/workers")
    assert listing.json()["stats"] == {"regular_count": 1, "prefill_count": 0, "decode_count": 0}
    assert "engine-secret" not in listing.text + bridge.log + web.log
    assert web.post("/workers", json={"url": sim.url + "/v1/"}).status_code == 409


def test_an_engine_is_unhealthy_until_it_has_answered(shared_cluster, web, add):
    port = free_port()
    location = web.post("/workers", json={"url": f"http://127.0.0.1:{port}"}).json()["location"]
    until(lambda: web.get(location).json()["state"] == "starting")
    assert not web.get(location).json()["is_healthy"]
    assert web.get("/ready").status_code == 503
    shared_cluster.sim(port=port)
    until(lambda: web.get(location).json()["is_healthy"])
    assert web.get("/ready").ok


def test_a_wrong_key_is_named_and_can_be_changed(shared_cluster, web, bridge, add):
    sim = shared_cluster.sim(api_key="right-secret")
    location = web.post("/workers", json={"url": sim.url, "api_key": "wrong-secret"}).json()["location"]
    until(lambda: "refused the worker's key" in web.get(location).text)
    assert "wrong-secret" not in web.get(location).text + bridge.log
    assert web.request("PATCH", location, json={"api_key": "right-secret"}).status_code == 202
    until(lambda: web.get(location).json()["is_healthy"])
    assert web.chat().ok


def test_a_pair_is_added_with_its_types_bootstrap_port_tokenizer_and_template(
    shared_cluster, web, add, tmp_path
):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "^"}')
    (template := tmp_path / "own.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    port, own = free_port(), {"tokenizer_path": str(tmp_path), "chat_template": str(template)}
    prefill = shared_cluster.sim(dialect="sglang-grpc", role="prefill", bootstrap_port=port)
    prefill.configure(bootstrap_port=free_port())  # as behind a port mapping, it names another
    decode = shared_cluster.sim(dialect="sglang-grpc", role="decode")
    add(prefill, worker_type="prefill", bootstrap_port=port, **own), add(decode, worker_type="decode", **own)
    assert web.get("/workers").json()["stats"] == {"regular_count": 0, "prefill_count": 1, "decode_count": 1}
    assert web.chat().json()["choices"][0]["message"]["content"] == answer("^Hello")


def test_pause_resume_and_other_changes(shared_cluster, web, add):
    location = add(shared_cluster.sim())
    assert web.request("PATCH", location, json={"paused": True}).status_code == 202
    job = web.submit()
    web.request("PATCH", location, json={"cost": 3, "labels": {"rack": "7"}})
    until(lambda: web.get(location).json()["cost"] == 3)
    assert (web.get(location).json()["labels"]["rack"], shared_cluster.job(job).status) == ("7", "queued")
    web.request("PATCH", location, json={"paused": False})
    assert web.result(job)["status"] == "completed"


def test_removal_drains_first(shared_cluster, web, add):
    sim = shared_cluster.sim()
    location = add(sim)
    sim.hold(after=2)
    events = sse_events(web.chat(max_tokens=6, stream=True))
    assert web.request("DELETE", location).status_code == 202
    until(lambda: web.get(location).json()["state"] == "draining")
    sim.release()
    assert text_of(events) == answer("Hello", 6)
    until(lambda: web.get(location).status_code == 404)
    assert sim.stats()["seen"] == 1


def test_ranks_are_nodes_addressed_by_rank_and_removed_together(shared_cluster, web, add):
    sim = shared_cluster.sim(dialect="sglang", dp_size=2)
    add(sim, dp_aware=True, policy="round_robin", model_id="ranked")
    until(
        lambda: (
            [each["url"] for each in web.get("/workers").json()["workers"]]
            == [f"{sim.url}@0", f"{sim.url}@1"]
        )
    )
    for _ in range(4):
        assert web.chat(model="ranked").ok
    assert {each["body"]["routed_dp_rank"] for each in sim.requests()} == {0, 1}
    assert web.request("DELETE", f"/workers/{sim.url}@1").status_code == 202
    until(lambda: web.get("/workers").json()["total"] == 0)


def test_loads_and_flush_report_by_node(shared_cluster, web, add):
    telling, mute = shared_cluster.sim(dialect="sglang"), shared_cluster.sim()
    add(telling), add(mute, model_id="mute")
    telling.hold(after=4)
    job = web.submit()
    until(lambda: telling.stats()["held"])
    loads = {each["worker"]: each["load"] for each in web.get("/get_loads").json()["workers"]}
    assert loads == {telling.url: 1 + 4, mute.url: -1}
    telling.release()
    web.result(job)
    flushed = web.post("/flush_cache")
    assert (flushed.status_code, flushed.json()["successful"]) == (206, [telling.url])
    assert [each["worker"] for each in flushed.json()["failed"]] == [mute.url]
    assert web.post("/flush_cache", params={"worker": telling.url}).status_code == 200
    assert telling.stats()["flushes"] == 2


@pytest.mark.parametrize(
    "body",
    [{}, {"url": "gpu1:8000"}, {"url": "file:///tmp/x"}, {"url": "http://127.0.0.1:99999"}, {"url": 5}],
)
def test_a_bad_engine_is_a_400_in_the_routers_shape(web, body):
    response = web.post("/workers", json=body)
    assert (response.status_code, response.json()["code"]) == (400, "INVALID_VALUE")
    assert "url" in response.json()["error"]


def test_an_unknown_worker_is_a_404_and_all_need_the_admin_key(web):
    for method in ("GET", "PATCH", "DELETE"):
        assert web.request(method, "/workers/nobody", json={}).status_code == 404
    for path in ("/workers", "/get_loads"):
        assert web.get(path, key=None).status_code == 401

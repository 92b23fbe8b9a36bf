"""Webhooks from real processes to a receiver on loopback. With no node, jobs end by cancelling."""

import json

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from app.webhooks.storage import Event, webhook_view
from tasks.queue import jobs
from tasks.queue.models import declare_model
from tasks.redis.store import script_call
from tasks.runtime.settings import RedisSettings
from tests.app.batches.support import start
from tests.app.batches.test_restarts import chores_of
from tests.cluster import Cluster, chat_body
from tests.redis_server import RedisServer
from tests.support import until


@pytest.fixture(scope="module")
def stack(shared_cluster):
    declare_model(shared_cluster.store, "sim", "{}")
    quick = {"webhook_backoff": 0.01, "webhook_tries": 3, "chore_timeout": 2}
    clock = shared_cluster.clock(webhook_allow="127.0.0.1", webhook_timeout=300, **quick)
    return shared_cluster.web(webhook_allow="127.0.0.1"), clock


@pytest.fixture
def web(stack):
    return stack[0]


def end_job(web, url, **fields):
    job_id = web.submit(webhook_url=url, **fields)
    assert web.get(f"/v1/jobs/{job_id}").json()["webhook"]["status"] == "pending"
    web.post(f"/v1/jobs/{job_id}/cancel")
    return f"/v1/jobs/{job_id}"


def settled(web, path):
    return until(lambda: (webhook := web.get(path).json()["webhook"])["status"] != "pending" and webhook)


def test_a_webhook_is_signed_retried_and_shown_on_its_job(web, receiver):
    receiver.script = [500, 302]
    path = end_job(web, receiver.url, metadata={"né": 1})
    webhook = settled(web, path)
    assert (webhook["status"], [each["status_code"] for each in webhook["deliveries"]]) == (
        "delivered",
        [500, 302, 200],
    )
    assert [headers["webhook-id"] for headers, _ in receiver.seen] == [webhook["id"]] * 3

    headers, body = receiver.seen[-1]
    event = Webhook(web.get("/v1/webhooks/secret").json()["secret"]).verify(body, headers)
    assert (event["type"], event["data"]["metadata"]) == ("job.cancelled", {"né": 1})
    assert path.endswith(event["data"]["id"])
    with pytest.raises(WebhookVerificationError):
        Webhook(web.post("/v1/webhooks/secret").json()["secret"]).verify(body, headers)


@pytest.mark.parametrize(("script", "tries"), [([503] * 9, 3), ([410], 1)])
def test_it_is_given_up_after_its_tries_or_a_410(web, receiver, script, tries):
    receiver.script = list(script)
    webhook = settled(web, end_job(web, receiver.url))
    assert (webhook["status"], len(webhook["deliveries"]), len(receiver.seen)) == ("failed", tries, tries)


def test_the_openai_sdk_unwraps_a_batchs_event(shared_cluster, web, receiver):
    batch_id = start(web, b"null\n", webhook_url=receiver.url)
    assert settled(web, f"/v1/batches/{batch_id}")["status"] == "delivered"
    (headers, body), secret = receiver.seen[0], shared_cluster.run("keys", "webhook-secret").stdout.strip()
    event = web.openai().webhooks.unwrap(body, headers, secret=secret)
    assert (event.type, event.data.id) == ("batch.failed", batch_id)


def test_loopback_is_refused_unless_allowed(cluster, receiver):
    declare_model(cluster.store, "sim", "{}")
    cluster.clock()
    web = cluster.web()
    asked = {"endpoint": "/v1/chat/completions", "body": chat_body(), "webhook_url": receiver.url}
    assert "--webhook-allow" in web.post("/v1/jobs", json=asked).json()["error"]["message"]
    # The same receiver, by a name that only resolving shows to be loopback.
    webhook = settled(web, end_job(web, receiver.url.replace("127.0.0.1", "2130706433")))
    assert (webhook["status"], len(webhook["deliveries"]), receiver.connections) == ("failed", 1, 0)


def test_a_chore_that_a_dead_process_had_taken_is_queued_again(shared_cluster, web, receiver):
    store, job_id = shared_cluster.store, web.submit(webhook_url=receiver.url)
    queue = store.key("dramatiq", "chores")
    # In one transaction with the job's end, what Dramatiq's fetch does for a process that then dies.
    fetch = "redis.call('SADD', KEYS[2], redis.call('RPOP', KEYS[1])); redis.call('ZADD', KEYS[3], 1, 'dead')"
    keys = (queue, store.key("dramatiq", "__acks__.dead.chores"), store.key("dramatiq", "__heartbeats__"))
    store.run("cancel", job="none", reason="")  # loads the script
    store.execute(
        ("MULTI",), script_call("cancel", job=job_id, reason="Test."), ("EVAL", fetch, 3, *keys), ("EXEC",)
    )
    assert settled(web, f"/v1/jobs/{job_id}")["status"] == "delivered"
    until(lambda: not store.redis.exists(queue + ".msgs", keys[1]))
    assert len(receiver.seen) == 1


def waiting_retries(store):
    """Those that a process has taken into its memory."""
    return sum(store.redis.scard(key) for key in store.redis.scan_iter(store.key("dramatiq", "__acks__*.DQ")))


def test_a_delivery_and_a_retry_that_die_with_their_process_are_made_again(cluster, receiver):
    declare_model(cluster.store, "sim", "{}")
    clock = cluster.clock(webhook_allow="127.0.0.1", webhook_timeout=4, webhook_backoff=4, chore_timeout=1)
    web = cluster.web(webhook_allow="127.0.0.1")
    receiver.script = [503, "drip"]
    retried = end_job(web, receiver.url)
    until(lambda: waiting_retries(cluster.store))
    under_way = end_job(web, receiver.url)
    until(lambda: len(receiver.seen) >= 2)
    chores_of(clock).kill()
    assert [settled(web, path)["status"] for path in (retried, under_way)] == ["delivered"] * 2
    assert (len(receiver.seen), len({body for _, body in receiver.seen})) == (4, 2)


def test_a_retry_outlives_an_outage_of_redis(tmp_path, receiver):
    with RedisServer(tmp_path) as server, Cluster(RedisSettings(redis_url=server.url), tmp_path) as cluster:
        declare_model(cluster.store, "sim", "{}")
        clock = cluster.clock(
            webhook_allow="127.0.0.1", webhook_backoff=3, chore_timeout=1, redis_timeout=0.5
        )
        web = cluster.web(webhook_allow="127.0.0.1")
        receiver.script = [503]
        path = end_job(web, receiver.url)
        until(lambda: waiting_retries(cluster.store))
        server.client.client_pause(60_000, all=False)
        until(lambda: clock.log.count("Consumer encountered a connection error") >= 2)
        server.client.client_unpause()
        assert settled(web, path)["status"] == "delivered"


def test_an_event_that_the_first_release_left_pending_is_delivered(shared_cluster, stack, receiver):
    store, key = shared_cluster.store, shared_cluster.store.key("webhook", "job_old")
    due = store.now() + 1500
    event = {"id": "evt_old", "owner": "default", "url": receiver.url, "body": '{"a": 1}', "keep": 60_000}
    earlier = {"at": due - 5000, "took": 4, "status_code": 503, "error": "The receiver answered 503."}
    event |= {"status": "pending", "tries": 1, "settled": 1, "due": due, "deliveries": [earlier]}
    store.redis.set(key, json.dumps(event))
    store.redis.zadd(store.key("webhooks", "due"), {"job_old": due})
    until(lambda: webhook_view(store, "job_old")["status"] == "delivered")
    first, second = webhook_view(store, "job_old")["deliveries"]
    assert (first["status_code"], second["status_code"], second["at"] >= due / 1000) == (503, 200, True)
    assert [(headers["webhook-id"], body) for headers, body in receiver.seen] == [("evt_old", b'{"a": 1}')]


def test_a_receiver_that_hangs_delays_only_its_own_events(web, receiver):
    receiver.script = ["drip"] * 40
    stuck = [end_job(web, f"{receiver.url}?n={number}") for number in range(40)]
    until(lambda: len(receiver.seen) == 8 and web.get(stuck[-1]).json()["webhook"]["id"])
    receiver.script.clear()
    for _ in range(5):
        assert settled(web, end_job(web, receiver.url + "/healthy"))["status"] == "delivered"
    assert len(receiver.seen) == 8 + 5
    receiver.closing.set()
    assert {settled(web, path)["status"] for path in stuck} == {"delivered"}


def test_a_slow_receiver_gets_fewer_threads_and_its_key_never_all(store):
    def claim(subject, url, owner="k"):
        event = Event(id=subject, owner=owner, url=url, body="{}", keep=1000)
        claimed = store.run("claim_webhook", subject=subject, event=event, patience=60_000, threads=8)
        return isinstance(claimed, dict)

    def claimed(urls):
        return sum(claim(f"{url}{at}", url) for at, url in enumerate(urls))

    assert claim("first", "http://slow/")
    store.run("settle_webhook", subject="first", tries=1, status="delivered", wait=0, took=9000)
    assert claimed(["http://slow/"] * 9) == 1
    assert claimed(f"http://SLOW/{number}" for number in range(9)) == 1
    assert claimed(f"http://host{number}/" for number in range(9)) == 4
    assert claim("last", "http://slow/", owner="other")


def test_webhooks_are_delivered_from_a_full_redis(tmp_path, receiver):
    with RedisServer(tmp_path) as server, Cluster(RedisSettings(redis_url=server.url), tmp_path) as cluster:
        declare_model(cluster.store, "sim", "{}")
        clock = cluster.clock(webhook_allow="127.0.0.1", webhook_backoff=0.01)
        web = cluster.web(webhook_allow="127.0.0.1")
        accepted = [web.submit(webhook_url=receiver.url) for _ in range(80)]
        server.client.config_set("maxmemory", 1)
        receiver.script = [503] * 5
        for job_id in accepted:
            jobs.cancel(cluster.store, job_id)
        until(lambda: len(receiver.seen) == 85)
        assert "Traceback" not in clock.log

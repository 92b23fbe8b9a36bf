"""Webhooks from real processes to a receiver on loopback. With no node, jobs end by cancelling."""

import json

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from app.webhooks.storage import Event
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
    quick = {"webhook_backoff": 0.01, "webhook_tries": 3, "chore_timeout": 0.5}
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


def make_due(store, path):
    """Moves to the time of an event's next delivery, if it is to have one."""
    subject = path.rpartition("/")[2]
    key, due = store.key("webhook", subject), store.key("webhooks", "due")

    def move(pipe):
        event = json.loads(pipe.get(key))
        pipe.multi()
        pipe.set(key, json.dumps(event | {"due": 1}), keepttl=True)
        pipe.zadd(due, {subject: 1}, xx=True)

    store.redis.transaction(move, key)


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


def test_a_delivery_that_dies_with_its_process_is_made_again(shared_cluster, stack, web, receiver):
    receiver.script = ["drip"]
    path = end_job(web, receiver.url)
    until(lambda: receiver.seen)
    chores_of(stack[1]).kill()
    make_due(shared_cluster.store, path)
    assert settled(web, path)["status"] == "delivered"
    assert receiver.seen[0][1] == receiver.seen[1][1]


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
        return store.run("claim_webhook", subject=subject, event=event, patience=60_000, threads=8)

    def claimed(urls):
        return sum(bool(claim(f"{url}{at}", url)) for at, url in enumerate(urls))

    assert claim("first", "http://slow/")
    store.run("settle_webhook", subject="first", tries=1, status="delivered", wait=0, took=9000)
    assert claimed(["http://slow/"] * 9) == 1
    assert claimed(f"http://SLOW/{number}" for number in range(9)) == 1
    assert claimed(f"http://host{number}/" for number in range(9)) == 4
    assert claim("last", "http://slow/", owner="other")


def test_webhooks_are_delivered_from_a_full_redis(tmp_path, receiver):
    with RedisServer(tmp_path) as server, Cluster(RedisSettings(redis_url=server.url), tmp_path) as cluster:
        declare_model(cluster.store, "sim", "{}")
        clock, web = cluster.clock(webhook_allow="127.0.0.1"), cluster.web(webhook_allow="127.0.0.1")
        accepted = [web.submit(webhook_url=receiver.url) for _ in range(80)]
        server.client.config_set("maxmemory", 1)
        for job_id in accepted:
            jobs.cancel(cluster.store, job_id)
        until(lambda: len(receiver.seen) == 80)
        assert "Traceback" not in clock.log

"""Webhooks from real processes to a receiver on loopback. With no node, jobs end by cancelling."""

import json

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from app.webhooks.book import Event
from tasks.models import declare_model
from tasks.records import DEFAULT_OWNER
from tasks.store import script_call
from tests.batches.support import start
from tests.batches.test_restarts import chores_of
from tests.cluster import chat_body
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


def test_a_slow_receiver_leaves_a_thread_to_other_keys_and_loses_no_event(cluster, receiver):
    store, allow = cluster.store, {"webhook_allow": "127.0.0.1"}
    declare_model(store, "sim", "{}")
    cluster.clock(chore_threads=2, webhook_timeout=300, **allow)
    web = cluster.web(admin_key="admin", **allow)
    store.redis.set(store.key("webhooks", "slow", DEFAULT_OWNER), 1)
    receiver.script = ["drip"]
    first = end_job(web, receiver.url)
    until(lambda: receiver.seen)
    second = end_job(web, receiver.url)
    until(lambda: web.get(second).json()["webhook"]["id"])

    other = web.post("/admin/api/keys", json={"name": "other"}).json()["key"]
    batch_id = start(web, b"null\n", other, webhook_url=receiver.url)
    assert settled(web, f"/v1/batches/{batch_id}")["status"] == "delivered"
    assert [json.loads(body)["type"] for _, body in receiver.seen] == ["job.cancelled", "batch.failed"]

    receiver.closing.set()
    assert settled(web, first)["status"] == "delivered"
    make_due(store, second)
    assert settled(web, second)["status"] == "delivered"


def test_a_key_counts_as_slow_after_one_long_delivery(store):
    def claim(subject, owner):
        event = Event(id=subject, owner=owner, url="http://receiver", body="{}", keep=1000)
        return store.run("claim_webhook", subject=subject, event=event, patience=60_000, most_slow=2)

    def settle(subject, took):
        store.run("settle_webhook", subject=subject, tries=1, status="delivered", wait=0, took=took)

    assert all(claim(subject, "slow") for subject in "abc")
    settle("a", took=9000)
    assert claim("d", "slow") is None
    assert store.redis.zscore(store.key("webhooks", "due"), "d")
    assert claim("e", "other")
    settle("b", took=9000)
    assert claim("f", "slow")

"""API keys on two real gateways."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from app.cli.keys import command
from app.keys.storage import KeyRequest, create_key, revoke_key
from tasks.runtime.errors import Refusal
from tests.cluster import chat_body
from tests.support import until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def stack(shared_cluster):
    """The first gateway has an admin key, and the second has none."""
    one, two = shared_cluster.web(wait=False, admin_key="admin"), shared_cluster.web(wait=False)
    sim = shared_cluster.sim(slots=4, dialect="vllm")
    shared_cluster.worker(sim, slots=4)
    assert two.wait().chat().ok, "a gateway is open until the first key is made"
    return one.wait(), two, sim


@pytest.fixture
def new_key(stack):
    return lambda name="team", **fields: stack[0].post("/admin/api/keys", json={"name": name} | fields).json()


@pytest.fixture
def cli(shared_cluster):
    env = shared_cluster.env | {"COLUMNS": "200"}  # so that no other test's key makes a table fold
    return lambda *args: CliRunner().invoke(command, args, env=env, catch_exceptions=False)


def chat(web, key, **fields):
    return web.post(CHAT, key=key["key"], json=chat_body(**{"max_tokens": 2} | fields))


def submit(web, key, body=None, **fields):
    return web.post("/v1/jobs", key=key["key"], json={"endpoint": CHAT, "body": body or chat_body()} | fields)


def test_a_key_is_shown_once_stored_hashed_and_revoked_everywhere(shared_cluster, stack, cli):
    one, two, _ = stack
    key = {"key": cli("create", "[b]ci", "--rpm", "50", "--model", "sim").stdout.strip()}
    assert [chat(web, key).status_code for web in (one, two)] == [200, 200]
    store, table = shared_cluster.store, cli("list").stdout
    stored = b"".join(store.redis.hkeys(store.key("keys")) + store.redis.hvals(store.key("keys"))).decode()
    assert key["key"][-20:] not in stored + table + one.get("/admin/api/keys").text + one.log + two.log
    assert ("[b]ci" in table, "50 requests/min" in table) == (True, True)

    cli("revoke", "[b]ci")
    assert [chat(web, key).status_code for web in (one, two)] == [401, 401]
    assert {each["name"]: each["revoked_at"] for each in json.loads(cli("list", "--json").stdout)}["[b]ci"]


def test_once_a_key_exists_every_v1_route_needs_one(stack, new_key):
    new_key()
    reads = ("/v1/models", "/v1/jobs", "/v1/files", "/v1/files/room", "/v1/batches", "/v1/webhooks/secret")
    writes = (CHAT, "/v1/embeddings", "/v1/messages", "/v1/jobs", "/v1/files", "/v1/batches")
    assert {stack[1].get(path).status_code for path in reads} == {401}
    assert {stack[1].post(path, json={}).status_code for path in writes} == {401}


def test_only_the_admin_manages_keys(stack, new_key):
    key, one = new_key(), stack[0]
    calls = [
        ("GET", "keys"),
        ("POST", "keys"),
        ("DELETE", f"keys/{key['id']}"),
        ("GET", "usage"),
        ("GET", "usage.csv"),
    ]
    assert {
        one.request(method, f"/admin/api/{path}", key=key["key"]).status_code for method, path in calls
    } == {403}


@pytest.mark.parametrize(
    "fields",
    [
        {"name": " "},
        {"name": "a\nb"},
        {"concurrency": 0},
        {"tokens_per_minute": 10**30},
        {"highest_class": "vip"},
        {"rpm": 1},
    ],
)
def test_a_bad_key_request_names_its_field(new_key, fields):
    assert new_key(**fields)["error"]["param"] == next(iter(fields))


def test_a_name_that_two_keys_have_revokes_neither(store):
    ids = [create_key(store, KeyRequest("twin"))[0].id for _ in range(2)]
    with pytest.raises(Refusal, match=ids[0]):
        revoke_key(store, "twin")
    revoke_key(store, ids[0])
    assert revoke_key(store, "twin").id == ids[1]


def test_allowed_models_and_the_highest_class(stack, new_key):
    one, narrow, humble = stack[0], new_key(models=["other"]), new_key(highest_class="batch")
    assert (chat(one, narrow).status_code, one.get("/v1/models", key=narrow["key"]).json()["data"]) == (
        403,
        [],
    )
    assert submit(one, humble, priority="normal").json()["error"]["code"] == "priority_not_allowed"
    assert one.result(chat(one, humble).headers["x-request-id"])["priority"] == "batch"


def test_the_request_limit_holds_across_gateways(stack, new_key):
    key = new_key(requests_per_minute=2)
    replies = [submit(stack[at % 2], key) for at in range(4)]
    assert [each.status_code for each in replies] == [202, 202, 429, 429]
    assert all(1 <= int(each.headers["Retry-After"]) <= 30 for each in replies[2:])
    assert chat(stack[0], new_key()).ok


def test_the_token_limit_counts_answers_and_holds_across_gateways(stack, new_key):
    key = new_key(tokens_per_minute=20)
    assert chat(stack[0], key, max_tokens=100).ok
    refused = chat(stack[1], key)
    assert (refused.status_code, int(refused.headers["Retry-After"]) > 60) == (429, True)


def test_the_concurrency_limit_holds_across_gateways_until_a_job_ends(stack, new_key):
    (one, two, _), key = stack, new_key(concurrency=1)
    held = submit(one, key, chat_body(sim={"hold": 1})).json()["id"]
    refused = chat(two, key)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    one.post(f"/v1/jobs/{held}/cancel")
    assert chat(two, key).ok


def test_a_key_sees_only_its_own_jobs(stack, new_key):
    web, ours, theirs = stack[0], new_key(), new_key()
    path = f"/v1/jobs/{web.result(submit(web, ours).json()['id'])['id']}"
    calls = [("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("POST", "/retry")]
    assert {web.request(method, path + end, key=theirs["key"]).status_code for method, end in calls} == {404}
    assert [len(web.get("/v1/jobs", key=key["key"]).json()["data"]) for key in (ours, theirs)] == [1, 0]
    secrets = [web.get("/v1/webhooks/secret", key=key["key"]).json()["secret"] for key in (ours, theirs)]
    assert secrets[0] != secrets[1]


def test_usage_counts_a_job_once_across_a_takeover_and_exports_as_csv(stack, new_key, cli):
    web, key = stack[0], new_key("=cmd()")
    body = chat_body("two words", max_tokens=9, sim={"fault": "reset", "after": 4})
    job = web.result(submit(web, key, body).json()["id"])
    assert (job["status"], len(job["attempts"])) == ("completed", 2)

    (row,) = until(lambda: web.get(f"/admin/api/usage?key={key['id']}").json()["data"])
    day = datetime.fromtimestamp(job["ended_at"], UTC).date().isoformat()
    counts = {"requests": 1, "prompt_tokens": 2, "completion_tokens": 9}
    assert row == {"day": day, "key": key["id"], "name": "=cmd()", "model": "sim"} | counts
    exported = web.get(f"/admin/api/usage.csv?key={key['id']}&start={day}&end={day}").text
    assert list(csv.reader(io.StringIO(exported))) == [
        list(row),
        [day, key["id"], "'=cmd()", "sim", "1", "2", "9"],
    ]
    assert cli("usage", key["id"], "--csv").stdout_bytes == exported.encode()
    assert "=cmd()" in cli("usage").stdout
    assert web.get("/admin/api/usage?end=2020-01-01").json()["data"] == []
    assert web.get("/admin/api/usage?start=yesterday").status_code == 400

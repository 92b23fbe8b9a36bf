"""A request's body steers no engine against inferq, and learns nothing of another key's prompts."""

import dataclasses

import pytest

from tasks.engine import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, EngineError
from tests.support import until
from tests.workers.engines.calls import call, run_split
from workers.engines.privacy import hide_cache_hits

DOCUMENT = [{"role": "user", "content": "word " * 320}]
CACHE = {"cache_tokens": 10_000, "block_size": 16}
KEYS = ("ann", "bob", "ann", "bob")


def told(engine, salt, **fields):
    *_, last = engine.run(call(salt=salt, messages=DOCUMENT, **fields))
    return last.data["usage"]["prompt_tokens_details"]["cached_tokens"], "timings" in last.data


def hits(sim):
    return [request["cached_tokens"] for request in sim.requests()]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_salt_parts_the_cache_and_replaces_the_bodys(sims, connect, dialect):
    engine = connect(sims(dialect, **CACHE).url)
    assert [told(engine, key, cache_salt="same")[0] for key in KEYS] == [0, 0, 320, 320]


@pytest.mark.parametrize(
    ("dialect", "endpoint", "salt"),
    [
        *(("vllm", route, "ann") for route in (COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES)),
        *(("sglang", route, "ann") for route in (COMPLETIONS, RESPONSES, MESSAGES)),
        ("sglang", EMBEDDINGS, None),
        ("openai", CHAT, None),
    ],
)
def test_a_salt_goes_to_the_routes_that_take_one(sims, connect, dialect, endpoint, salt):
    sim = sims(dialect)
    list(connect(sim.url).run(call(endpoint, salt="ann", input="Hello")))
    assert sim.requests()[0]["body"].get("cache_salt") == salt


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_both_legs_have_the_salt_and_inferqs_own_transfer_fields(sims, connect, dialect):
    legs = [sims(dialect, role) for role in ("prefill", "decode")]
    own = {"kv_transfer_params": {"remote_port": 1}, "bootstrap_room": 1, "disagg_prefill_dp_rank": 7}
    run_split(*(connect(sim.url, role=sim.options.role) for sim in legs), call(salt="ann", **own))
    for [request] in (sim.requests() for sim in legs):
        body = request["body"]
        assert (body["cache_salt"], request["state"]) == ("ann", "completed")
        names = ["kv_transfer_params"] if dialect == "vllm" else ["bootstrap_room", "disagg_prefill_dp_rank"]
        assert all(body.get(name) != own[name] for name in names)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", ["openai", "llamacpp", "ollama"])
def test_an_engine_without_salts_tells_a_key_of_no_hit(sims, connect, dialect, stream):
    sim = sims(dialect, **CACHE)
    engine = connect(sim.url)
    assert {told(engine, key, stream=stream) for key in KEYS} == {(0, False)}
    assert told(engine, None)[0] == told(connect(sim.url, labels={"cache": "shared"}), "bob")[0] == 320


def test_an_engine_that_refuses_the_salt_answers_and_tells_of_no_hit(sims, connect):
    engine = connect(sims("vllm", refuses="cache_salt", **CACHE).url)
    assert [told(engine, key)[0] for key in KEYS] == [0, 0, 0, 0]


def test_an_error_that_names_the_salt_cannot_switch_it_off(sims, connect):
    sim = sims("vllm", refuses="stream", refusal="Wrong: stream, stream_options, cache_salt")
    asked = call(salt="ann")
    list(connect(sim.url).run(dataclasses.replace(asked, asked={"messages": asked.body["messages"]})))
    assert {request["body"]["cache_salt"] for request in sim.requests()} == {"ann"}


@pytest.mark.parametrize(("labels", "expected"), [({}, [0, 0, 320, 320]), ({"cache": "off"}, [0, 0, 0, 0])])
def test_llamacpp_computes_afresh_what_only_another_key_has_sent(sims, connect, labels, expected):
    sim = sims("llamacpp", **CACHE)
    engine = connect(sim.url, labels=labels)
    for key in (None, *KEYS):
        told(engine, key)
    assert hits(sim) == [0, *expected]


def test_hidden_hits_still_count_as_prompt():
    usage = {"input_tokens": 10, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 1000}
    hide_cache_hits({"message": {"usage": usage}})
    assert usage == {"input_tokens": 1210}
    usage = {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 8}, "prompt_cache_hit_tokens": 8}
    hide_cache_hits({"response": {"usage": usage}})
    assert usage == {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 0}}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [(CHAT, {}), (CHAT, {"n": 2}), (COMPLETIONS, {"prompt": ["a", "b"]}), (EMBEDDINGS, {}), (RESPONSES, {})],
)
def test_a_body_never_names_the_request(sims, connect, dialect, endpoint, fields):
    sim, asked = sims(dialect), call(endpoint, rid="1", request_id="1", input="Hello", **fields)
    list(connect(sim.url).run(asked))
    [request] = sim.requests()
    if endpoint == RESPONSES:
        assert request["body"]["request_id"] == f"resp_{asked.id}"
    elif dialect == "sglang":
        assert (request["body"]["rid"], request["body"].get("request_id")) == (asked.id, None)
    else:
        assert (request["headers"]["x-request-id"], request["body"].get("request_id")) == (asked.id, None)


def test_sglang_is_flushed_and_told_to_abort_with_its_admin_key(sims, connect):
    sim = sims("sglang", api_key="secret-key", admin_key="admin-key")
    with pytest.raises(EngineError, match="--engine-admin-key"):
        connect(sim.url, api_key="secret-key").flush()
    engine = connect(sim.url, api_key="secret-key", admin_key="admin-key")
    engine.flush()
    sim.hold(after=1)
    stream = engine.run(call())
    next(stream)
    stream.close()
    until(lambda: sim.requests()[0].get("aborted_by_id"))
    assert sim.stats()["flushes"] == 1

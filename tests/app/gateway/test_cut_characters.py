"""Text that a client has cut between the two halves of a surrogate pair."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.intake.bodies import parse_body
from tasks.runtime.errors import Refusal
from tests.app.batches.support import content, ended, jsonl, line, results, start
from tests.cluster import chat_body
from tests.sim import answer

CUT, MENDED = "😀 \ud83d", "😀 \ufffd"
PIECES = [
    r"\ud83d",
    r"\uDE00",
    r"\udBFF",
    r"\udc00",
    r"\ud7ff",
    r"\ue000",
    r"\\",
    r"\"",
    "ud83d",
    "ude00",
    "é",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_only_lone_halves_are_replaced(written):
    text = json.loads(f'"{written}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    value, raw = parse_body(f'{{"{written}": ["{written}"]}}'.encode())
    assert value == json.loads(raw) == {text: [text]}


def test_an_ordinary_body_is_not_copied():
    raw = json.dumps({"a": "😀"}).encode()
    assert parse_body(raw)[1] is raw


@pytest.mark.parametrize("raw", [rb'{"a": "\ud83d",}', rb'{"a": "\ud83"}', b'{"a": "\\ud83d \xff"}'])
def test_other_faults_are_still_refused(raw):
    with pytest.raises(Refusal, match="not valid JSON"):
        parse_body(raw)


@pytest.mark.parametrize("padding", ["", "x" * 600_000], ids=["light", "heavy"])
def test_a_request_and_a_job_are_answered(web, sim, padding):
    assert web.chat(CUT, user=padding).ok
    job = web.result(web.submit(chat_body(CUT, user=padding), metadata={"title": CUT}))
    assert (job["status"], job["metadata"]) == ("completed", {"title": MENDED})
    assert [each["body"]["messages"][0]["content"] for each in sim.requests()] == [MENDED, MENDED]


def test_a_batchs_line_is_answered(web, shared_cluster):
    shared_cluster.clock()
    imported = web.post("/v1/batches/import", files={"file": ("in.jsonl", jsonl([line(1, CUT)]))})
    for batch in (start(web, [line(1, CUT)]), imported.json()["id"]):
        good, bad = results(web, ended(web, batch))
        assert (list(map(content, good)), bad) == ([answer(MENDED, 3)], [])

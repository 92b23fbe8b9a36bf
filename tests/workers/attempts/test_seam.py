"""What the simulated engine never does at a seam."""

import socket

import pytest

from tasks.engine import CHAT, Call, Output, Resume
from tests.cluster import text_of
from workers.attempts.carried import Carried
from workers.attempts.json_rest import GrowingJson, JsonFormat
from workers.attempts.progress import Progress
from workers.attempts.seam import Misfit, fitted
from workers.attempts.ways import Rest


def continued(before, pieces, body=None, field="content", **facts):
    call = Call("c", CHAT, body or {}, resume=Resume(before, 2, None))
    outputs = (Output({"choices": [{"index": 0, "delta": {field: piece}}]}) for piece in pieces)
    return [each.data for each in fitted(outputs, Rest(call, 0, Carried(), Progress(), False, **facts))]


@pytest.mark.parametrize("stop", ["END", ["never", "END"]])
@pytest.mark.parametrize("pieces", [["ND", "more"], ["N", "D more"]])
def test_the_rest_of_a_stop_string_ends_the_answer(stop, pieces):
    (finish,) = continued("the E", pieces, {"stop": stop})
    assert finish["choices"] == [{"index": 0, "delta": {}, "finish_reason": "stop"}]


def test_text_that_only_began_like_one_is_kept():
    assert text_of(continued("the E", ["N", "TRY", " D"], {"stop": "END"})) == "NTRY D"


def test_an_engine_that_starts_to_reason_in_the_content_is_not_followed():
    with pytest.raises(Misfit):
        continued("So far", ["Hm"], field="reasoning_content")


@pytest.mark.parametrize("pieces", [["\n", "\n", "b"], ["\n\nb"], ["\n", "\nb"]])
def test_what_the_engine_writes_again_is_not_sent_again(pieces):
    assert text_of(continued("a", pieces, overlap="\n\n")) == "b"


@pytest.mark.parametrize("pieces", [["b"], [" ", "b"], [" b"]])
def test_other_white_space_will_do_only_on_the_last_try(pieces):
    with pytest.raises(Misfit):
        continued("a", pieces, overlap="\n")
    assert text_of(continued("a", pieces, overlap="\n", last_try=True)) == "b"


@pytest.mark.parametrize(
    ("before", "rest", "kept"),
    [
        ('{"a": "}', '"} More', '"}'),
        ('{"a": "[', '"} More', '"}'),
        ('"a\\', '"b" c', '"b"'),
        ("[1", "]\n", "]\n"),
    ],
)
def test_json_ends_where_its_value_does(before, rest, kept):
    assert GrowingJson(before).add(rest) == kept


def test_a_schema_makes_the_worker_fetch_nothing(tmp_path):
    (file := tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for uri in (f"http://127.0.0.1:{listener.getsockname()[1]}/", file.as_uri()):
            assert not GrowingJson("{}").fits(JsonFormat({"$ref": uri}), cut_short=False)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert GrowingJson("{}").fits(JsonFormat({"$ref": "#/$defs/a", "$defs": {"a": {}}}), cut_short=False)

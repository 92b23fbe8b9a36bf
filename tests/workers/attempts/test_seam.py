"""A stop string whose beginning an engine sent before it failed. The simulated engine never does that."""

import pytest

from tasks.engine import CHAT, Output, Resume
from tasks.queue.eventlog import read_entry
from tasks.queue.records import Job
from tests.cluster import text_of
from workers.attempts.transcript import Transcript


def continued(stop, before, pieces):
    times = dict.fromkeys(("wait", "timeout", "keep", "grace", "max_attempts"), 1)
    job = Job(
        id="j", kind="job", endpoint=CHAT, model="m", owner="o", priority="normal", prompt_tokens=7, **times
    )
    transcript = Transcript(job, {"stop": stop}, [], hold_tools=False, most_bytes=1 << 20)
    transcript.carry_on(Resume(before, 2, None))
    for piece in pieces:
        if not transcript.stopped:
            transcript.take(Output({"choices": [{"index": 0, "delta": {"content": piece}}]}))
    usage = transcript.close()
    return [read_entry(line).json() for line in transcript.lines], usage


@pytest.mark.parametrize("stop", ["END", ["never", "END"]])
@pytest.mark.parametrize("pieces", [["ND", "more"], ["N", "D more"]])
def test_the_rest_of_a_stop_string_ends_the_answer(stop, pieces):
    (finish, usage), counted = continued(stop, "the E", pieces)
    assert finish["choices"] == [{"index": 0, "delta": {}, "finish_reason": "stop"}]
    assert usage["usage"]["total_tokens"] == 7 + counted.completion_tokens > 9


def test_text_that_only_began_like_one_is_kept():
    chunks, _ = continued("END", "the E", ["N", "TRY", " D"])
    assert text_of(chunks) == "NTRY D"

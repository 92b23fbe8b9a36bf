"""How long an engine may be silent, on a clock that the tests move."""

import dataclasses
from types import SimpleNamespace

import pytest

from tasks.engine import CHAT, EMBEDDINGS, EngineLoad, Pace
from tests.workers.engines.calls import call
from workers.attempts import liveness
from workers.attempts.liveness import Activity, Liveness
from workers.settings import WorkerSettings

TOOLS = [{"type": "function", "function": {"name": "look"}}]
DAY = 86_400


class Node:
    def __init__(self, clock, counts):
        self.clock, self.activity = clock, Activity(Pace(prefill=100))
        self.load = EngineLoad(running=1, waiting=0, kv_usage=0.0, work=0) if counts else None
        self.activity.note(self.load)

    def begin(self, endpoint=CHAT, *, prompt=0, started=False, settings=None, **body):
        watched = Liveness(WorkerSettings(**settings or {}), self.activity, call(endpoint, **body), prompt)
        self.activity.calls.add(watched)
        if started:
            watched.token(finished=False)
        return watched

    def lasts(self, watched, works_for=0, gauge="work", **load):
        """Seconds until the call is cut off, or a day."""
        for passed in range(10, DAY, 10):
            self.clock.now += 10
            if passed <= works_for:
                self.load = dataclasses.replace(self.load, **{gauge: getattr(self.load, gauge) + 1}, **load)
            self.activity.note(self.load)
            if watched.deadline() <= self.clock.now:
                return passed
        return DAY


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(liveness, "time", clock)
    return clock


@pytest.fixture
def counting(clock):
    return Node(clock, counts=True)


@pytest.fixture
def blind(clock):
    return Node(clock, counts=False)


def test_a_hung_stream_is_caught(counting, blind):
    for node in (counting, blind):
        assert node.lasts(node.begin()) == 120
        assert node.lasts(node.begin(started=True)) == 60


@pytest.mark.parametrize("body", [{"tools": TOOLS}, {"stream": False}, {"reasoning_effort": "high"}])
def test_counters_tell_a_silent_call_from_a_hung_one(counting, body):
    assert counting.lasts(counting.begin(**body)) == 120
    assert counting.lasts(counting.begin(**body), works_for=7200) == 7200 + 120


@pytest.mark.parametrize("body", [{"tools": TOOLS}, {"stream": False}, {"reasoning_effort": "high"}])
def test_without_counters_a_silent_call_has_the_time_that_its_answer_may_take(blind, body):
    assert blind.lasts(blind.begin(max_tokens=1000, **body)) == 200 + 120
    assert blind.lasts(blind.begin(**body)) == 1640 + 120


def test_a_slow_kind_of_engine_has_longer_but_not_for_ever(blind):
    blind.activity.pace = Pace(decode=1, loading=300)
    assert blind.lasts(blind.begin(stream=False, max_tokens=1000)) == 1000 + 300 + 120
    assert blind.lasts(blind.begin(stream=False, max_tokens=100_000)) == 7200 + 300 + 120


def test_an_engine_that_hid_its_reasoning_may_do_so_again(blind):
    blind.activity.reasons = True
    assert blind.lasts(blind.begin(max_tokens=1000)) == 200 + 120


def test_an_engine_that_reports_every_token_gets_no_such_time(blind):
    watched = blind.begin(tools=TOOLS)
    watched.sign("token")
    assert blind.lasts(watched) == 60


def test_a_stream_that_was_refused_is_waited_for_as_a_whole_answer(blind):
    watched = blind.begin(max_tokens=1000)
    watched.sign("whole")
    assert blind.lasts(watched) == 200 + 120


@pytest.mark.parametrize("endpoint", [CHAT, EMBEDDINGS])
def test_the_first_tokens_limit_follows_the_prompt(blind, endpoint):
    assert blind.lasts(blind.begin(endpoint, prompt=100_000)) == 1000 + 120


def test_a_prompt_whose_progress_is_reported_has_time_for_one_step(blind):
    watched = blind.begin(prompt=100_000)
    watched.sign("prompt")
    assert blind.lasts(watched) == 50 + 120


def test_a_cache_that_fills_shows_a_prompt_being_computed(counting):
    assert counting.lasts(counting.begin(prompt=1000), works_for=1500, gauge="kv_usage") == 1500 + 130


def test_a_stream_waits_out_a_step_of_its_neighbours_prompt(blind):
    blind.begin(prompt=100_000)
    assert blind.lasts(blind.begin(started=True)) == 50 + 60


def test_work_for_others_does_not_hide_a_lost_call_for_ever(counting):
    counting.begin(started=True)
    assert counting.lasts(counting.begin(started=True), works_for=DAY) == 600 + 60
    assert counting.lasts(counting.begin(), works_for=DAY, waiting=1) == 3600 + 600 + 120
    assert (
        counting.lasts(counting.begin(stream=False, max_tokens=500), works_for=DAY, waiting=0) == 1100 + 120
    )


def test_timeouts_that_were_set_are_not_stretched_by_estimates(counting, blind):
    settings = {"first_token_timeout": 20, "stall_timeout": 30}
    counting.begin(prompt=100_000)
    assert counting.lasts(counting.begin(prompt=100_000, settings=settings), works_for=DAY, waiting=1) == 20
    assert counting.lasts(counting.begin(started=True, settings=settings), works_for=DAY) == 30
    assert blind.lasts(blind.begin(started=True, tools=TOOLS, settings=settings)) == 30
    # These are making tokens all the while.
    assert counting.lasts(counting.begin(started=True, tools=TOOLS, settings=settings), works_for=500) == 530
    assert blind.lasts(blind.begin(stream=False, max_tokens=1000, settings=settings)) == 200 + 20


@pytest.mark.parametrize(("hangs", "seconds"), [(False, 320), (True, 120)])
def test_a_job_that_was_silent_once_gets_time_to_reason_while_its_engine_answers(blind, hangs, seconds):
    blind.activity.hangs = hangs
    again = Liveness(WorkerSettings(), blind.activity, call(stream=True, max_tokens=1000), 0, was_silent=True)
    assert blind.lasts(again) == seconds
    again.token(finished=False)
    assert blind.lasts(again) == 60


def test_a_check_may_wait_behind_other_calls_until_one_has_stalled(blind, clock):
    assert not blind.activity.may_be_working()
    blind.begin(stream=True)
    assert blind.activity.may_be_working()
    blind.activity.stalled_at = clock.now
    assert not blind.activity.may_be_working()

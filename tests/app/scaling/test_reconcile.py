import pytest

from app.scaling import request_builder
from app.scaling.providers import Inventory, Member, load_provider
from app.scaling.request_builder import RequestBuilder
from app.scaling.settings import ScalerSettings
from tasks.runtime.errors import SetupError
from tests.app.scaling.support import Passes, pool

KIND = "m/mixed"


class Listed:
    """A provider whose list changes only when the test changes it."""

    def __init__(self, count, *members):
        self.show(count, *members)
        self.reads, self.requests = 0, []

    def show(self, count, *members):
        members = [member(each) if isinstance(each, str) else each for each in members]
        self.inventory = Inventory({KIND: count, "m/decode": 0}, members)

    def read(self, pools):
        self.reads += 1
        return self.inventory

    def submit(self, request):
        self.requests.append((request.counts, sorted(each.id for each in request.delete)))


def member(name, status="running", kind=KIND, **fields):
    return Member(name, kind, name, status, **fields)


def test_one_read_and_one_request_for_all_pools():
    provider = Listed(1, "a")
    Passes(provider, pool(), pool(role="decode")).run(3, 2)
    assert (provider.reads, provider.requests) == (1, [({KIND: 3, "m/decode": 2}, [])])


def test_nothing_is_submitted_without_a_change_and_only_workers_count():
    provider = Listed(1, "a", member("gateway", kind="web"))
    passes = Passes(provider)
    passes.serve({"a": 0})
    assert passes.run(1).done
    assert passes.run().done
    assert provider.requests == []


def test_only_the_idle_one_goes_even_if_the_list_is_stale():
    provider = Listed(3, "a", "b", "c")
    passes = Passes(provider)
    passes.serve({"a": 2, "b": 0, "c": 1})
    assert not passes.run(2).done
    assert not passes.run(2).done
    provider.show(2, "a", "b", "c")
    assert not passes.run(2).done
    provider.show(2, "a", member("b", "deleting"), "c")
    assert passes.run(2).done
    assert (passes.drained, provider.requests) == (["b"], [({KIND: 2}, ["b"])])


def test_a_change_that_never_shows_is_sent_again_in_the_end():
    provider = Listed(0)
    passes = Passes(provider)
    for passes.now in (0, 1, 30, 31):
        passes.run(1)
    assert provider.requests == [({KIND: 1}, [])] * 2


def test_a_busy_worker_is_drained_before_it_goes():
    provider = Listed(2, "a", "b")
    passes = Passes(provider)
    passes.serve({"a": 1, "b": 2})
    passes.run(1)
    passes.serve({"b": 0})  # idle now, but the choice has been made
    assert not passes.run(1).done
    assert (passes.drained, provider.requests) == (["a"], [])
    del passes.workers["a"]
    passes.run(1)
    assert provider.requests == [({KIND: 1}, ["a"])]


def test_a_drain_has_a_deadline():
    provider = Listed(1, "a")
    passes = Passes(provider)
    passes.serve({"a": 1})
    for passes.now, sent in [(0, 0), (119, 0), (120, 1)]:
        passes.run(0)
        assert len(provider.requests) == sent


def test_one_that_is_still_starting_goes_first():
    provider = Listed(2, "a", member("b", "starting"))
    passes = Passes(provider)
    passes.serve({"a": 0})
    passes.run(1)
    assert provider.requests == [({KIND: 1}, ["b"])]


def test_the_extra_pod_of_a_rollout_is_left_alone():
    provider = Listed(1, "old", member("new", "starting"))
    passes = Passes(provider)
    passes.serve({"old": 0})
    assert passes.run(1).done
    assert provider.requests == []


def test_done_only_once_the_workers_serve():
    passes = Passes(Listed(2, "a", "b"))
    passes.serve({"a": 0})
    assert not passes.run(2).done
    passes.serve({"b": 0})
    assert passes.run(2).done


def test_failed_workers_are_replaced_ever_more_slowly():
    provider = Listed(1)
    passes, times = Passes(provider), []
    for passes.now in range(20):
        provider.show(1, member(f"try{len(provider.requests)}", "failed", detail="it crashed"))
        assert passes.run(1).problem == "it crashed"
        times += [passes.now] * (len(provider.requests) - len(times))
    assert times == [0, 1, 3, 7, 15]
    assert provider.requests[0] == ({KIND: 1}, ["try0"])


def test_one_that_never_registers_is_replaced_after_the_deadline():
    provider = Listed(1, "a")
    passes = Passes(provider, pool(start_deadline=50))
    for passes.now, requests in [(0, []), (50, []), (51, [({KIND: 1}, ["a"])])]:
        passes.run(1)
        assert provider.requests == requests


def test_the_hosts_of_a_replica_count_once_and_go_together():
    provider = Listed(2, *(member(f"{group}{host}", group=group) for group in "ab" for host in "01"))
    passes = Passes(provider)
    passes.serve({"a0": 1, "b0": 0})
    assert passes.run(2).done
    passes.run(1)
    change = RequestBuilder(provider.inventory)
    change.delete("b1")
    provider.submit(change.request())
    assert provider.requests == [({KIND: 1}, ["b0", "b1"])] * 2


def test_unknown_and_deleted_members_only_warn_and_counts_stop_at_zero(logged):
    events = logged(request_builder)
    change = RequestBuilder(Listed(1, "a", "b", member("c", "deleting")).inventory)
    for name in ("nobody", "c"):
        change.delete(name)
    assert change.request() is None
    for name in "aab":
        change.delete(name)
    assert change.request().counts == {KIND: 0}
    assert events == ["scaler.unknown_member", "scaler.already_deleting", "scaler.already_deleting"]


def test_a_provider_loads_from_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "cloud-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cloud\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[inferq.providers]\ncloud = {__name__}:Listed\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(load_provider("cloud", ScalerSettings()), Listed)
    with pytest.raises(SetupError, match="the providers are cloud, heroku, kubernetes, local"):
        load_provider("clowd", ScalerSettings())

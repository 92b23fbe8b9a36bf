"""How `inferq up` shares a machine among workers. Each child's settings are loaded as the child would."""

import dataclasses

import pytest

from app.cli.local import processes
from app.cli.local.processes import UpSettings, WorkerPlan
from app.cli.up import UP_SETTINGS
from tasks.runtime.errors import SetupError
from tasks.runtime.settings import load
from workers.builtin.settings import DEFAULT_MODEL, BuiltinSettings
from workers.settings import WorkerSettings


def make(**flags):
    return WorkerPlan(*(load(cls, flags, {}) for cls in (UpSettings, WorkerSettings, BuiltinSettings)), ())


def loaded(children, name, cls=WorkerSettings):
    return [getattr(load(cls, environ=child.env), name) for child in children]


def test_by_default_one_worker_runs_the_default_model_on_the_whole_machine(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (child,) = children = make().workers(["0", "1"])
    assert loaded(children, "model") == [DEFAULT_MODEL]
    assert loaded(children, "threads", BuiltinSettings) == [None]
    assert "CUDA_VISIBLE_DEVICES" not in child.env


def test_split_workers_get_their_own_names_gpus_cores_and_ports(monkeypatch):
    monkeypatch.setattr(processes, "_cores", lambda: 8)
    transfer = {"kv_port": 7000, "kv_host": "gpu", "kv_secret": "s" * 16}
    children = make(prefill=2, decode=1, name="rack", **transfer).workers(["4", "5"])
    assert loaded(children, "name") == ["rack-prefill-1", "rack-prefill-2", "rack-decode-1"]
    assert loaded(children, "role") == ["prefill", "prefill", "decode"]
    assert [child.env["CUDA_VISIBLE_DEVICES"] for child in children] == ["4", "5", "4"]
    assert loaded(children, "threads", BuiltinSettings) == [2, 2, 2]
    assert loaded(children, "kv_port", BuiltinSettings)[:2] == [7000, 7001]
    assert loaded(make(workers=2, threads=7).workers([]), "threads", BuiltinSettings) == [7, 7]
    assert make(max_workers=2).builtin.threads == 4


@pytest.mark.parametrize(
    ("flags", "dealt"),
    [
        ({}, ["abc"]),
        ({"workers": 2}, ["ac", "b"]),
        ({"workers": 4}, ["a", "b", "c", "a"]),
        ({"prefill": 1, "decode": 2}, ["a", "b", "c"]),
    ],
)
def test_engines_are_dealt_out_in_turn(flags, dealt):
    children = make(engine=("a", "b", "c"), **flags).workers([])
    assert ["".join(urls) for urls in loaded(children, "engine")] == dealt


def test_a_bridge_does_not_get_the_key_of_this_machines_engine(monkeypatch):
    monkeypatch.setenv("INFERQ_ENGINE_API_KEY", "secret")
    bridge = make(engine=("a",), engine_api_key="secret").bridge()
    assert (loaded([bridge], "bridge"), loaded([bridge], "engine_api_key")) == ([True], [None])
    assert make(bridge=True).workers([]) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prefill": 1}, "go together"),
        ({"min_workers": 0}, "needs --max-workers"),
        ({"min_workers": 3, "max_workers": 2}, "cannot be more"),
        ({"workers": 1, "max_workers": 2}, "only one of"),
        ({"workers": 0, "prefill": 1, "decode": 1}, "only one of"),
        ({"prefill": 1, "decode": 1, "engine": ("a",)}, "needs 2 --engine URLs"),
        ({"engine": ("a",), "engine_cmd": "b"}, "not both"),
    ],
)
def test_flags_that_contradict_each_other(flags, message):
    with pytest.raises(SetupError, match=message):
        make(**flags)


def test_no_two_processes_mean_different_things_by_one_flag():
    """`up` takes them all, and gives each flag to every class that has a field of its name."""
    meanings = {}
    for cls in UP_SETTINGS.values():
        for field in dataclasses.fields(cls):
            meanings.setdefault(field.name, set()).add((str(field.type), field.default))
    assert {name: found for name, found in meanings.items() if len(found) > 1} == {}

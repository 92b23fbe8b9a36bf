import base64
import contextlib
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.scaling import handshake
from app.scaling.etcd import EtcdDecisions
from app.scaling.handshake import Coordinator, Decision, DecisionReader, DecisionStoreDown, wait_for_any
from app.scaling.redis_decisions import RedisDecisions
from app.scaling.settings import EtcdSettings
from tasks.runtime.errors import SetupError
from tests.app.scaling.etcd_server import EtcdServer
from tests.app.scaling.support import make_certificate
from tests.support import free_port


def etcd_board(url, **settings):
    return contextlib.closing(EtcdDecisions(EtcdSettings(etcd_url=url, etcd_timeout=30, **settings)))


@pytest.fixture(params=["etcd", "redis"])
def board(request, redis_server):
    if request.param == "redis":
        yield RedisDecisions(redis_server.client, "handshake-test:")
        return
    with etcd_board(request.getfixturevalue("etcd_server").url) as board:
        yield board


@pytest.fixture
def name():
    return secrets.token_hex(4)


def counts(mixed=-1, prefill=-1, decode=-1):
    return {"mixed": mixed, "prefill": prefill, "decode": decode}


def test_unset_reads_as_minus_one(board, name):
    assert Coordinator(board, name).state == DecisionReader(board, name).get() == Decision(counts(), -1, -1)


def test_ids_rise_from_zero_and_a_count_may_stay(board, name):
    coordinator, client = Coordinator(board, name), DecisionReader(board, name)
    assert coordinator.update({"prefill": 1, "decode": 2}) == "published"
    assert client.get() == Decision(counts(prefill=1, decode=2), 0, -1)
    client.complete(client.get())
    assert coordinator.update({"prefill": 1, "decode": 2}) == coordinator.update({}) == "unchanged"
    assert Coordinator(board, name).update({"decode": 0}) == "published"
    assert client.get() == Decision(counts(prefill=1, decode=0), 1, 0)


def test_an_unacknowledged_decision_holds_up_the_next_for_a_while(board, name):
    now = [0]
    coordinator = Coordinator(board, name, max_wait=30, clock=lambda: now[0])
    outcomes = []
    for now[0], count in [(0, 1), (100, 2), (129, 3), (130, 4), (131, 5)]:
        outcomes.append(coordinator.update({"mixed": count}))
    assert outcomes == ["published", "skipped", "skipped", "published", "skipped"]
    assert DecisionReader(board, name).get() == Decision(counts(mixed=4), 1, -1)


def test_unreadable_values_and_unknown_keys_are_logged_once(board, name, logged):
    events = logged(handshake)
    damaged = {
        "num_prefill_workers": "many",
        "decision_id": "\xff",
        "scaled_decision_id": "7",
        "colour": "red",
    }
    board.write(name, damaged, {})
    coordinator = Coordinator(board, name)
    assert coordinator.load() == Decision(counts(prefill=0), -1, 7)
    assert sorted(events) == ["handshake.unknown_key", *["handshake.unreadable_value"] * 2]
    assert DecisionReader(board, name).get().counts == counts()
    assert coordinator.update({"prefill": 1}) == "published"
    assert not DecisionReader(board, name).get().acknowledged


def test_of_two_coordinators_one_gets_each_id(board, name, monkeypatch):
    first, second = Coordinator(board, name), Coordinator(board, name)
    read_too_early = second.load()
    first.update({"mixed": 1})
    monkeypatch.setattr(second, "load", lambda: read_too_early)
    assert second.update({"mixed": 2}) == "skipped"
    assert first.load() == Decision(counts(mixed=1), 0, -1)


def test_waiting_for_completion_is_bounded(board, name):
    coordinator, client = Coordinator(board, name), DecisionReader(board, name)
    assert coordinator.wait_for_completion(0, 1)
    coordinator.update({"mixed": 1})
    assert not coordinator.wait_for_completion(0.001, 3)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(coordinator.wait_for_completion, 0.01, 6000)
        client.complete(client.get())
        assert waiting.result()


def test_an_old_acknowledgement_does_not_undo_a_new_one(board, name):
    coordinator, client = Coordinator(board, name, max_wait=0), DecisionReader(board, name)
    coordinator.update({"mixed": 1})
    old = client.get()
    coordinator.update({"mixed": 2})
    client.complete(client.get())
    client.complete(old)
    assert client.get().scaled_id == 1


def test_wait_sees_each_decision_once(board, name):
    coordinator, client = Coordinator(board, name), DecisionReader(board, name)
    coordinator.update({"mixed": 1})
    assert wait_for_any([client], 60)
    client.complete(client.get())
    assert not wait_for_any([client], 0.05)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait_for_any, [DecisionReader(board, f"{name}-other"), client], 60)
        coordinator.update({"mixed": 2})
        assert waiting.result()


def test_a_watch_blocks_until_a_change_after_its_revision(board, name):
    _, revision = board.read(name)
    began = time.monotonic()
    board.watch({name: revision}, 0.1)
    assert time.monotonic() - began > 0.09
    board.write(name, {"decision_id": "0"}, {})
    board.watch({name: revision}, 3600)


def test_etcd_holds_dynamos_keys_from_one_transaction(etcd_server, name):
    with etcd_board(etcd_server.url) as board:
        Coordinator(board, name).update(counts(3, 1, 2))
    start, end = (base64.b64encode(f"v1/{name}{tail}".encode()).decode() for tail in "/0")
    pairs = etcd_server.call("kv/range", key=start, range_end=end)["kvs"]
    assert {base64.b64decode(pair["key"]).decode(): base64.b64decode(pair["value"]) for pair in pairs} == {
        f"v1/{name}/planner/num_mixed_workers": b"3",
        f"v1/{name}/planner/num_prefill_workers": b"1",
        f"v1/{name}/planner/num_decode_workers": b"2",
        f"v1/{name}/planner/decision_id": b"0",
    }
    assert len({pair["mod_revision"] for pair in pairs}) == 1


def test_wait_misses_nothing_across_a_restart_and_a_compaction(tmp_path, monkeypatch):
    with EtcdServer(tmp_path) as etcd, etcd_board(etcd.url) as ours, etcd_board(etcd.url) as theirs:
        client, watch, calls = DecisionReader(ours, "n"), ours.watch, []

        def late_watch(revisions, timeout):
            calls.append(revisions)
            if len(calls) == 1:
                etcd.kill()
                try:
                    watch(revisions, 3600)
                finally:
                    etcd.start()
            for count in range(3):
                Coordinator(theirs, "n", max_wait=0).update({"mixed": count})
            etcd.call("kv/compaction", revision=theirs.read("n")[1], physical=True)
            watch(revisions, 3600)

        monkeypatch.setattr(ours, "watch", late_watch)
        assert wait_for_any([client], 120)
        assert (len(calls), client.get().id) == (2, 2)


def test_etcd_with_a_password_and_a_dead_first_endpoint(tmp_path):
    (tmp_path / "dead").mkdir()
    with EtcdServer(tmp_path) as etcd:
        with EtcdServer(tmp_path / "dead") as dead:
            pass
        etcd.call("auth/user/add", name="root", password="s3cret/")
        etcd.call("auth/role/add", name="root")
        etcd.call("auth/user/grant", user="root", role="root")
        etcd.call("auth/enable")
        with etcd_board(f"{dead.url},{etcd.url}".replace("//", "//root:s3cret%2F@")) as board:
            with pytest.raises(DecisionStoreDown) as failure:
                board.read("n")
            assert "s3cret" not in str(failure.value)
            _, revision = board.read("n")
            assert Coordinator(board, "n").update({"mixed": 1}) == "published"
            board.watch({"n": revision}, 3600)


def test_etcd_over_tls_with_a_client_certificate(tmp_path):
    certificate, key = make_certificate(tmp_path)
    trust = [f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"]
    etcd, url = EtcdServer(tmp_path, *trust, "--client-cert-auth"), f"https://127.0.0.1:{free_port()}"
    etcd.more_urls.append(url)
    with etcd:
        with etcd_board(url, etcd_ca=certificate) as board, pytest.raises(DecisionStoreDown):
            board.read("n")
        with etcd_board(url, etcd_ca=certificate, etcd_cert=certificate, etcd_key=key) as board:
            assert Coordinator(board, "n").update({"mixed": 1}) == "published"


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port"])
def test_a_bad_etcd_url_is_named(url):
    with pytest.raises(SetupError, match="ETCD_URL"):
        EtcdDecisions(EtcdSettings(etcd_url=url))


def test_children_do_not_inherit_the_protobuf_variable():
    variable = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"
    env = {key: value for key, value in os.environ.items() if key != variable}
    code = f"import os, app.scaling.etcd; assert {variable!r} not in os.environ"
    subprocess.run([sys.executable, "-c", code], env=env, check=True)

import os
import socket
from dataclasses import asdict

import pytest

from tasks.runtime.errors import Refusal, SetupError
from tests.support import until
from tests.workers.builtin.support import SECRET, hear
from tests.workers.builtin.tiny import BLOCK_BYTES, Local, prompt_of, save_model
from workers.builtin import kv_file
from workers.builtin.settings import BuiltinSettings
from workers.builtin.transfer import PendingTransfers, collect

TCP = {"kv_port": 0, "kv_host": "127.0.0.1", "kv_secret": SECRET}
BODY = {"prompt": prompt_of(50), "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def prefill(tiny_model):
    return Local(tiny_model, "prefill", **TCP)


@pytest.fixture
def decode(tiny_model):
    return Local(tiny_model, "decode", kv_secret=SECRET, block_size=7)


def handoff(prefill, protocol="ipc", resume=None, **body):
    ticket = prefill.ask({"prefill": True, "resume": resume}, **body)
    return {"handoff": {"protocol": protocol, "ticket": ticket}, "resume": resume}


@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
@pytest.mark.parametrize(
    "body",
    [
        BODY,
        BODY | {"max_tokens": 1},
        BODY | {"prompt": ["a", "bcd" * 9], "n": 2, "temperature": 1, "seed": 5},
    ],
    ids=["greedy", "one token", "several choices"],
)
def test_a_split_job_is_a_mixed_one_and_decode_computes_no_prompt(local, prefill, decode, protocol, body):
    orders = handoff(prefill, protocol, **body)
    split, mixed = decode.whole(orders, **body), local.whole(**body)
    assert split["choices"] == mixed["choices"]
    assert orders["handoff"]["ticket"]["prompt_tokens"] == mixed["usage"]["prompt_tokens"]
    assert decode.service.load()["prompt_tokens_computed"] == 0
    assert prefill.service.load()["tokens"] == 0


@pytest.mark.parametrize("cut", [1, 9, 20])
def test_a_split_job_can_be_resumed(local, prefill, decode, cut):
    outputs = local.outputs(**BODY)
    before = hear(outputs[:cut])
    resume = asdict(before.resume())
    rest = decode.outputs(handoff(prefill, resume=resume, **BODY), **BODY)
    assert hear(outputs[:cut] + rest) == hear(outputs)
    assert decode.service.load()["prompt_tokens_computed"] == 0


def test_cached_tokens_are_those_of_the_prefill_engine(prefill, decode):
    prefill.whole(**BODY)
    assert decode.whole(handoff(prefill, **BODY), **BODY)["usage"]["prompt_tokens_details"] == {
        "cached_tokens": 48
    }


def test_a_prompt_waits_for_room_on_a_full_decode_engine(tiny_model, local, prefill):
    small = Local(tiny_model, "decode", kv_memory=5 * BLOCK_BYTES)
    body = BODY | {"prompt": [prompt_of(48, seed) for seed in range(3)]}
    assert small.whole(handoff(prefill, **body), **body)["choices"] == local.whole(**body)["choices"]
    assert small.service.load()["prompt_tokens_computed"] == 0


def test_a_cache_of_other_weights_or_another_prompt_or_format_is_refused(
    tiny_model, tmp_path, prefill, decode, monkeypatch
):
    for other in (
        Local(save_model(tmp_path, seed=1), "decode"),
        Local(tiny_model, "decode", dtype="bfloat16"),
    ):
        with pytest.raises(Refusal, match="was computed with"):
            other.ask(handoff(prefill, **BODY), **BODY)
    with pytest.raises(Refusal, match="another prompt"):
        decode.ask(handoff(prefill, **BODY), **BODY | {"prompt": prompt_of(50, 1)})
    with monkeypatch.context() as patch:
        patch.setattr(kv_file, "FORMAT", "2")
        newer = handoff(prefill, **BODY)
    with pytest.raises(Refusal, match="format 2"):
        decode.ask(newer, **BODY)


def test_a_file_that_is_not_safetensors_is_refused(decode):
    ticket = PendingTransfers(BuiltinSettings(), 100).deposit(b"\x80\x04not safetensors")
    with pytest.raises(Refusal, match="damaged"):
        decode.ask({"handoff": {"protocol": "ipc", "ticket": ticket}}, **BODY)


def fetch(protocol, ticket, secret=SECRET):
    with collect(protocol, ticket, secret) as file:
        return os.pread(file.fileno(), ticket["bytes"], 0)


@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
def test_a_ticket_is_good_once(protocol):
    content = os.urandom(2_500_000)
    ticket = PendingTransfers(BuiltinSettings(**TCP), 100).deposit(content)
    assert fetch(protocol, ticket) == content
    with pytest.raises(Refusal, match="used already"):
        fetch(protocol, ticket)


def test_a_wrong_secret_or_a_stray_client_gets_nothing_and_spoils_nothing():
    ticket = PendingTransfers(BuiltinSettings(**TCP), 100).deposit(b"cache")
    with pytest.raises(Refusal, match="different --kv-secret"):
        fetch("tcp", ticket, "another secret altogether")
    with socket.create_connection(tuple(ticket["tcp"])) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert fetch("tcp", ticket) == b"cache"


def test_a_transfer_that_does_not_match_its_mac_is_refused():
    ticket = PendingTransfers(BuiltinSettings(**TCP), 100).deposit(b"cache")
    with pytest.raises(Refusal, match="changed on the way"):
        fetch("tcp", ticket | {"bytes": 4})


def test_tcp_is_off_unless_asked_for(tiny_model, prefill, decode):
    closed = Local(tiny_model, "prefill", kv_secret=SECRET)
    assert closed.service.describe()["protocols"] == ["ipc"]
    assert prefill.service.describe()["protocols"] == decode.service.describe()["protocols"] == ["ipc", "tcp"]
    with pytest.raises(Refusal, match="does not offer tcp"):
        decode.ask(handoff(closed, "tcp", **BODY), **BODY)
    with pytest.raises(SetupError, match="--kv-secret"):
        BuiltinSettings(kv_port=0, kv_host="127.0.0.1")


def test_a_busy_port_is_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="already in use"):
        PendingTransfers(BuiltinSettings(**TCP | {"kv_port": taken.getsockname()[1]}), 100)


def test_uncollected_tickets_expire_and_are_bounded():
    brief = PendingTransfers(BuiltinSettings(kv_ticket_ttl=0.05), 100)
    ticket = brief.deposit(b"cache")
    until(lambda: len(brief) == 0)
    with pytest.raises(Refusal, match="expired"):
        fetch("ipc", ticket)

    small = PendingTransfers(BuiltinSettings(), 100)
    tickets = [small.deposit(bytes([number]) * 60) for number in range(5)]
    assert len(small) == 2
    assert fetch("ipc", tickets[-1]) == b"\4" * 60

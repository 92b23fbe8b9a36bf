"""The stand-ins, checked by the routers that SGLang's and vLLM's makers ship. Both must be on PATH."""

import subprocess
from contextlib import contextmanager, suppress

import pytest
import requests

from tests.sim import Sim, answer
from tests.support import free_port, until
from tests.workers.engines.calls import PROMPT

pytestmark = pytest.mark.optin


@contextmanager
def router(*command):
    port = free_port()
    listen = ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval", "1"]
    listen += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with subprocess.Popen([*command, *listen]) as process:
        try:
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            process.kill()


def answered(url):
    body = {"model": "sim", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 6}
    with suppress(requests.ConnectionError):
        reply = requests.post(url, json=body, timeout=30)
        return reply.ok and reply.json()["choices"][0]["message"]["content"]
    return None


def check_split(url, prefill, decode):
    assert until(lambda: answered(url)) == answer(PROMPT, 6)
    first, second = prefill.requests()[-1], decode.requests()[-1]
    assert (first["computed_tokens"], first["tokens"]) == (4, 1)
    assert (second["computed_tokens"], second["tokens"]) == (0, 6)


def test_smg_splits_a_job_on_the_sglang_stand_ins():
    bootstrap = free_port()
    with (
        Sim(dialect="sglang", role="prefill", bootstrap_port=bootstrap) as prefill,
        Sim(dialect="sglang", role="decode") as decode,
        router(
            *("smg", "launch", "--pd-disaggregation", "--disable-tokenizer-autoload"),
            *("--prefill", prefill.url, str(bootstrap), "--decode", decode.url),
        ) as url,
    ):
        check_split(url, prefill, decode)


def test_vllm_router_splits_a_job_on_the_vllm_stand_ins():
    with (
        Sim(dialect="vllm", role="prefill") as prefill,
        Sim(dialect="vllm", role="decode") as decode,
        router(
            "vllm-router", "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
        ) as url,
    ):
        check_split(url, prefill, decode)

import io
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from app.cli import submit
from app.cli.client import Client, ClientSettings
from tasks.queue.models import declare_model, remove_model
from tasks.runtime.children import inferq_command
from tasks.runtime.errors import Refusal, SetupError
from tests.sim import answer
from tests.support import free_port, until

KEY = "the-admin-key"


@pytest.fixture(scope="module")
def sim(shared_cluster):
    sim = shared_cluster.sim()
    shared_cluster.worker(sim)
    return sim


@pytest.fixture(autouse=True)
def _fresh_engine(sim):
    sim.reset()


@pytest.fixture(scope="module")
def web(shared_cluster, sim):
    return shared_cluster.web(admin_key=KEY)


def run(web, *args, input=None, key=KEY):
    env = {"INFERQ_URL": web.url, "INFERQ_ADMIN_KEY": key, "INFERQ_API_KEY": None}
    return CliRunner().invoke(submit.command, args, input=input, env=env, catch_exceptions=False)


def start(cluster, web, *args):
    command = inferq_command("submit", "--url", web.url, "--api-key", KEY, *args)
    # A run in the background ignores SIGINT, and a child would inherit that. A handler it does not.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            command, env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
    finally:
        signal.signal(signal.SIGINT, before)


def test_it_sends_the_flags_and_prints_only_the_answer(web, sim):
    done = run(web, "-", "--system", "Be brief.", "--max-tokens", "4", "--temperature", "0", input="Héllo")
    assert (done.exit_code, done.stdout) == (0, answer("Héllo", 4) + "\n")
    assert "cut off" in done.stderr
    body = sim.requests()[-1]["body"]
    assert (body["temperature"], [each["content"] for each in body["messages"]]) == (
        0,
        ["Be brief.", "Héllo"],
    )


def test_a_detached_job_is_printed_later(web):
    job = run(web, "Later", "--detach").stdout.strip()
    assert web.result(job)["status"] == "completed"
    assert run(web, "--job", job).stdout == answer("Later", 16) + "\n"


@pytest.mark.parametrize(
    ("args", "input"), [((), None), ((" ",), None), (("-",), b"\xff"), (("a", "--job", "b"), None)]
)
def test_a_missing_or_unreadable_prompt_is_a_usage_error(web, args, input):
    assert run(web, *args, input=input).exit_code == 2


def test_refusals_are_plain_sentences(web, sim):
    for args, key, message in (
        (("Hi",), "", "needs a key: give --api-key"),
        (("Hi", "--api-key", "wrong"), KEY, "key"),
        (("Hi", "--model", "nope"), KEY, "nope.*sim"),
        (("--job", "../x"), KEY, "."),
        (("Hi", "--url", f"localhost:{free_port()}"), KEY, "No gateway answers at http://localhost"),
    ):
        with pytest.raises(Refusal, match=message):
            run(web, *args, key=key)
    with pytest.raises(SetupError, match="--url must look like"):
        run(web, "Hi", "--url", "ftp://x")


def test_without_a_model_it_takes_the_only_one_that_has_nodes(shared_cluster, web):
    declare_model(shared_cluster.store, "idle", "{}")
    try:
        assert run(web, "Hi").stdout == answer("Hi", 16) + "\n"
    finally:
        remove_model(shared_cluster.store, "idle")


def test_an_answer_that_fails_halfway_exits_1(shared_cluster, web, sim):
    sim.fault("error", after=2, status=400, message="The engine gave up.")
    process = start(shared_cluster, web, "Hi")
    out, errors = process.communicate(timeout=60)
    assert (process.returncode, out, errors) == (1, answer("Hi", 2) + "\n", "inferq: The engine gave up.\n")


def test_it_streams_and_ctrl_c_cancels_the_job(shared_cluster, web, sim):
    sim.hold(after=2)
    process = start(shared_cluster, web, "Hi")
    assert process.stdout.read(len(answer("Hi", 2))) == answer("Hi", 2)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == ""
    assert process.returncode == 130
    until(lambda: sim.requests()[-1]["state"] == "aborted")


def test_the_answer_carries_on_when_the_gateway_comes_back(web, sim, monkeypatch):
    def restart_midway(chunks):
        yield next(chunks)
        web.kill()
        sim.release()
        web.start()
        yield from chunks

    show = submit._print
    monkeypatch.setattr(submit, "_print", lambda chunks: show(restart_midway(chunks)))
    monkeypatch.setattr(submit, "RESUME_FOR", 120)
    sim.hold(after=2)
    done = run(web, "Hi")
    assert (done.exit_code, done.stdout) == (0, answer("Hi", 16) + "\n")


def test_a_model_cannot_drive_the_terminal(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO())
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    submit._print(iter([{"choices": [{"delta": {"content": "a\x1b[2Jb\n"}}]}]))
    assert terminal.buffer.getvalue() == b"a\\x1b[2Jb\n"


def test_the_default_address_follows_port(monkeypatch, tmp_path):
    settings = ClientSettings(data_dir=str(tmp_path))
    monkeypatch.delenv("PORT", raising=False)
    assert Client(settings).url == "http://127.0.0.1:8000"
    monkeypatch.setenv("PORT", "5000")
    assert Client(settings).url == "http://127.0.0.1:5000"
    assert Client(ClientSettings(url="https://example.com/llm/v1/")).url == "https://example.com/llm"

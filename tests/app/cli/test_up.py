"""One `inferq up` with its private Redis, run from a folder that holds a user's own `app.py` and `tasks/`.

The tests share it, so none may change it.
"""

import json
import re
import shlex
import stat

import pytest
import requests

from tasks.runtime.datadir import redis_socket
from tasks.runtime.errors import EXIT_SETUP
from tests.app.cli.running import alive, private_cluster, start_up
from tests.cluster import chat_body, text_of
from tests.sim import answer, engine_cmd
from tests.support import free_port


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    for name in ("app.py", "tasks/__init__.py", "workers.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    (folder / ".env").write_text("INFERQ_SLOTS=3\r\n", encoding="utf-8-sig")
    with private_cluster(folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def up(machine):
    flags = ("--workers=2", "--engine-cmd", engine_cmd(), "--admin-key=s3cret-key")
    return start_up(machine, *flags, admin_key="s3cret-key")


def test_the_sdk_gets_an_answer_once_the_banner_shows(machine, up):
    assert {(node.spec.name, node.state, node.spec.slots) for node in machine.nodes()} == {
        (f"worker-{number}", "ready", 3) for number in (1, 2)
    }
    stream = up.openai().chat.completions.create(**chat_body(max_tokens=5), stream=True)
    assert text_of(stream) == answer("Hello", 5)


def test_the_banner_names_the_form_and_a_curl_line_that_works(up):
    assert f"Form       {up.url}/\n" in up.log
    _, url, _, header, _, body = shlex.split(re.search(r"curl .*", up.log)[0])
    name, value = header.replace("$INFERQ_ADMIN_KEY", up.key).split(": ")
    reply = requests.post(url, data=body, headers={name: value}, timeout=60)
    assert reply.json()["choices"][0]["message"]["content"] == answer("Hello!", 16)


def test_a_key_is_in_no_log_and_no_command_line_of_a_child(up):
    assert up.key not in up.log
    assert [process for process in alive(up.family()) if up.key in " ".join(process.cmdline())] == []


def test_json_logs_name_their_process(up):
    assert {"process": "worker-2", "event": "worker.started"} in [
        {name: event[name] for name in ("process", "event")} for event in up.events()
    ]


def test_the_private_redis_is_durable_and_closed_to_others(machine, up):
    config = machine.store.redis.config_get("appendonly", "maxmemory-policy", "port")
    assert config == {"appendonly": "yes", "maxmemory-policy": "noeviction", "port": "0"}
    data = machine.folder / "my data"
    for folder in (redis_socket(data).parent, data / "redis"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert json.loads((data / "inferq.json").read_text()) == {"format": 1}


def test_other_commands_find_it(machine, up):
    assert machine.run("submit", "Hi", admin_key=up.key).stdout == answer("Hi", 16) + "\n"
    findings = {each["check"]: each for each in json.loads(machine.run("doctor", "--json").stdout)}
    assert (findings["eviction"]["status"], findings["nodes"]["text"]) == ("ok", "2 of 2 ready.")


def test_a_second_up_on_the_folder_gets_one_sentence(machine, up):
    second = machine.run("up", port=free_port())
    assert second.returncode == EXIT_SETUP
    assert re.fullmatch(rf"inferq: Another `inferq up` \(process {up.process.pid}, .*\.\n", second.stderr)
    assert up.get("/ready").ok

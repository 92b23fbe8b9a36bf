"""Codex, Claude Code, opencode and Continue themselves, with the settings of docs/clients.md.

They must be on PATH: npm install -g @openai/codex @anthropic-ai/claude-code opencode-ai @continuedev/cli
"""

import json
import os
import subprocess

import pytest

from tasks.queue import jobs
from tests.support import free_port

pytestmark = [pytest.mark.optin, pytest.mark.timeout(400)]

NOTE, TASK = "The lighthouse is red.", "Read note.txt."


def codex(web, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "sim"
model_provider = "inferq"
model_context_window = 100000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.inferq]
name = "inferq"
base_url = "{web.url}/v1"
env_key = "INFERQ_API_KEY"
""")
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "read-only", TASK]
    return command, {}, 'exec_command {"cmd": "cat note.txt", "login": false}'


def claude(web, home):
    env = {"ANTHROPIC_BASE_URL": web.url, "ANTHROPIC_AUTH_TOKEN": web.key, "ANTHROPIC_MODEL": "sim"}
    env |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": "sim" for size in ("OPUS", "SONNET", "HAIKU")}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "100000"}
    return ["claude", "-p", TASK], env, "Read " + json.dumps({"file_path": str(home / "work/note.txt")})


def opencode(web, home):
    options = {"baseURL": f"{web.url}/v1", "apiKey": "{env:INFERQ_API_KEY}"}
    models = {"sim": {"limit": {"context": 100_000, "output": 16_000}}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}
    settings = {"model": "inferq/sim", "provider": {"inferq": provider}, "share": "disabled"}
    (home / "work/opencode.json").write_text(json.dumps(settings))
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")}
    return ["opencode", "run", TASK], env, "read " + json.dumps({"filePath": str(home / "work/note.txt")})


def cn(web, home):
    (home / ".continue").mkdir()
    (home / ".continue/config.yaml").write_text(f"""
name: inferq
version: 1.0.0
schema: v1
models:
  - name: sim
    provider: openai
    model: sim
    apiBase: {web.url}/v1
    apiKey: ${{{{ secrets.INFERQ_API_KEY }}}}
    capabilities: [tool_use]
    defaultCompletionOptions: {{contextLength: 100000, maxTokens: 16000}}
""")
    # No setting stops its check for updates, and Node's fetch ignores HTTP_PROXY.
    (home / "offline.js").write_text(f"""
const real = fetch;
fetch = async (url, ...rest) => String(url).startsWith("{web.url}/") ? real(url, ...rest) : Response.error();
""")
    env = {"CONTINUE_METRICS_ENABLED": "0", "NODE_OPTIONS": f"--require {home}/offline.js"}
    return ["cn", "-p", TASK], env, 'Read {"filepath": "note.txt"}'


def run(agent, web, sim, home):
    (work := home / "work").mkdir()
    (work / "note.txt").write_text(NOTE)
    command, env, call = agent(web, home)
    sim.configure(call=call)
    # Whatever is not for the gateway goes to a port where nothing listens.
    env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{free_port()}")
    env |= {"NO_PROXY": "127.0.0.1", "HOME": str(home), "PATH": os.environ["PATH"], "INFERQ_API_KEY": web.key}
    ran = subprocess.run(
        command, cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    print(ran.stdout, ran.stderr)
    return ran


def jobs_since(cluster, seq):
    return [job for job in reversed(jobs.list_jobs(cluster.store, None, 100)) if job.seq > seq]


@pytest.mark.parametrize("agent", [codex, claude, opencode, cn])
def test_it_finishes_a_task_while_the_engine_keeps_dying(cluster, web, sim, tmp_path, agent):
    before = int(cluster.store.redis.get(cluster.store.key("seq")) or 0)
    sim.die_in("reasoning", "call", "content")
    ran = run(agent, web, sim, tmp_path)
    assert ran.returncode == 0
    turns = [each["body"] for each in sim.requests() if each["body"].get("tools")]
    assert any(NOTE in each["content"] for each in turns[-1]["messages"] if each["role"] == "tool")
    assert turns[-1]["messages"][: len(turns[0]["messages"])] == turns[0]["messages"]
    assert turns[-1]["tools"] == turns[0]["tools"]

    made = jobs_since(cluster, before)
    assert {job.status for job in made} == {"completed"}
    assert [len(job.attempts) for job in made if len(job.attempts) > 1] == [3, 2]
    # Two turns and three takeovers, so the client repeated nothing.
    assert len(turns) == 5
    answer = web.result(next(job.id for job in made if len(job.attempts) == 2))["result"]
    assert ran.stdout.strip() in json.dumps(answer, ensure_ascii=False)
    assert len(ran.stdout.split()) == 16


@pytest.mark.parametrize(("agent", "words"), [(codex, "context window"), (claude, "too long")])
def test_it_takes_an_overflow_for_one(web, sim, tmp_path, agent, words):
    sim.configure(context=10)
    ran = run(agent, web, sim, tmp_path)
    assert words in (ran.stdout + ran.stderr).lower()

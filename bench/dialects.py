"""What translating costs a coding agent's turn of 400 KB: python -m bench.dialects

The same conversation goes as chat, as Messages and as Responses, in turns, to an engine that takes no time.
"""

import io
import json
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import requests

from app.dialects import messages_request
from tasks.engine import CHAT, MESSAGES, RESPONSES
from tasks.runtime.settings import RedisSettings
from tests.cluster import Cluster
from tests.redis_server import RedisServer

ROUNDS, WARM_UP, CALLS = 200, 10, 150
SOURCE = 'def add(first, second):\n    return f"{first + second}"\n' * 36
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Which file. " * 20}}}
TOOLS = [{"name": f"tool_{number}", "description": "It reads. " * 100} for number in range(20)]
SYSTEM = "Work with care. " * 1000


def bodies():
    turns, items = [{"role": "user", "content": "Mend it."}], [{"role": "user", "content": "Mend it."}]
    for number in range(CALLS):
        name, given = f"call_{number}", {"path": f"file_{number}.py"}
        used = {"type": "tool_use", "id": name, "name": "tool_0", "input": given}
        turns.append({"role": "assistant", "content": [{"type": "text", "text": "I read on."}, used]})
        turns.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": SOURCE}]}
        )
        items.append({"role": "assistant", "content": "I read on."})
        items.append(
            {"type": "function_call", "call_id": name, "name": "tool_0", "arguments": json.dumps(given)}
        )
        items.append({"type": "function_call_output", "call_id": name, "output": SOURCE})
    both = {"model": "sim", "stream": True}
    messages = both | {"system": SYSTEM, "messages": turns, "max_tokens": 8}
    messages["tools"] = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    responses = both | {"instructions": SYSTEM, "input": items, "max_output_tokens": 8, "store": False}
    responses["tools"] = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
    return {CHAT: messages_request.translate(messages).chat, MESSAGES: messages, RESPONSES: responses}


def measure(url, sent):
    times = defaultdict(list)
    with requests.Session() as session:
        for _ in range(WARM_UP + ROUNDS):
            for path, body in sent.items():
                began = time.perf_counter()
                session.post(url + path, data=body).raise_for_status()
                times[path].append(took := time.perf_counter() - began)
                time.sleep(took)  # a gateway has a key rest after a large body
    return {path: statistics.median(each[WARM_UP:]) * 1000 for path, each in times.items()}


def main():
    sent = {path: json.dumps(body).encode() for path, body in bodies().items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),  # a cluster prints the ends of its logs
        RedisServer(Path(folder)) as server,
        Cluster(RedisSettings(redis_url=server.url), Path(folder)) as cluster,
    ):
        cluster.worker(cluster.sim(endpoints="chat"))
        medians = measure(cluster.web().url, sent)
    for path, median in medians.items():
        print(
            f"{path:22} {len(sent[path]) / 1000:4.0f} KB {median:6.1f} ms {median - medians[CHAT]:+5.1f} ms"
        )


if __name__ == "__main__":
    main()

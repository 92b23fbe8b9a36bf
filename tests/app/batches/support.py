import json

from tests.cluster import chat_body
from tests.support import until

CHAT = "/v1/chat/completions"
ENDS = ("completed", "failed", "expired", "cancelled")


def line(name, text=None, **fields):
    body = chat_body(text or f"prompt {name}", **{"max_tokens": 3} | fields)
    return {"custom_id": str(name), "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return b"".join(json.dumps(each).encode() + b"\n" for each in lines)


def upload(web, data, key=..., **fields):
    return web.post(
        "/v1/files", key=key, files={"file": ("in.jsonl", data)}, data={"purpose": "batch"} | fields
    )


def start(web, lines, key=..., **fields):
    file = upload(web, lines if isinstance(lines, bytes) else jsonl(lines), key).json()
    response = web.post("/v1/batches", key=key, json={"input_file_id": file["id"], "endpoint": CHAT} | fields)
    assert response.status_code == 200, response.text
    return response.json()["id"]


def show(web, batch_id):
    return web.get(f"/v1/batches/{batch_id}").json()


def ended(web, batch_id):
    return until(lambda: (batch := show(web, batch_id))["status"] in ENDS and batch, timeout=120)


def results(web, batch):
    """Every line of both files, as (good, bad)."""
    return [
        [json.loads(each) for each in web.get(f"/v1/files/{name}/content").content.splitlines()]
        if name
        else []
        for name in (batch["output_file_id"], batch["error_file_id"])
    ]


def content(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]

"""OpenAI's chunks, for adapters whose engine speaks something else."""

import base64
import struct
from contextlib import closing

import msgspec

from tasks.engine import CHAT, Call, Json, Output, Outputs

MANY_VECTORS = 16


class ChunkWriter:
    def __init__(self, call: Call, created: int) -> None:
        self._chat = call.endpoint == CHAT
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{call.id}",
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "created": created,
            "model": call.body.get("model"),
        }
        self._role = {"role": "assistant"}

    def text(self, text: str) -> Json:
        return self._chunk(text, None)

    def finish(self, reason: str) -> Json:
        return self._chunk("", reason)

    def usage(self, prompt: int, completion: int, cached: int | None = None) -> Json:
        return self._head | {"choices": [], "usage": usage_of(prompt, completion, cached)}

    def _chunk(self, text: str, finish: str | None) -> Json:
        choice: Json = {"index": 0, "finish_reason": finish}
        if self._chat:
            choice["delta"] = self._role | ({"content": text} if text else {})
            self._role = {}
        else:
            choice["text"] = text
        return self._head | {"choices": [choice]}


def usage_of(prompt: int, completion: int, cached: int | None = None) -> Json:
    usage: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    return usage if cached is None else usage | {"prompt_tokens_details": {"cached_tokens": cached}}


def embeddings(model: str | None, data: list[Json], tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model, "usage": usage}


def embedding(index: int, vector: list[float], body: Json, *, many: bool) -> Json:
    """An item of an embeddings answer. With `many` it is encoded at once, and not in one go with them all."""
    value: object = msgspec.Raw(msgspec.json.encode(vector)) if many else vector
    if body.get("encoding_format") == "base64":
        value = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return {"object": "embedding", "index": index, "embedding": value}


def gathered(outputs: Outputs) -> Outputs:
    """A ChunkWriter's stream as one whole answer, or nothing if it did not finish."""
    pieces, finish = [], None
    with closing(outputs):
        for output in outputs:
            for choice in output.data["choices"]:
                pieces.append(choice.get("text") or choice.get("delta", {}).get("content", ""))
                finish = choice["finish_reason"]
            if "usage" in output.data:
                answer, whole = output.data, {"index": 0, "finish_reason": finish}
                if answer["object"] == "text_completion":
                    whole["text"] = "".join(pieces)
                else:
                    answer["object"] = "chat.completion"
                    whole["message"] = {"role": "assistant", "content": "".join(pieces)}
                yield Output(answer | {"choices": [whole]}, whole=True)

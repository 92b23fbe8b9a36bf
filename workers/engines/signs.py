"""Signs of life: fields that make an engine send a chunk for each token, even while it holds text back."""

from contextlib import closing

from tasks.engine import CHAT, Call, Output, Outputs


def writes_unseen(call: Call) -> bool:
    """Whether the call is a stream in which a parser may keep a whole tool call to itself."""
    return call.endpoint == CHAT and bool(call.body.get("stream") and call.body.get("tools"))


def strip_signs(outputs: Outputs, field: str) -> Outputs:
    """Take `field` out of each choice, as a sign of a token. Of a chunk with no more, only the sign stays."""
    opened = set()
    with closing(outputs):
        for output in outputs:
            output.data.pop("prompt_token_ids", None)
            shows = output.whole
            for choice in output.data.get("choices") or ():
                if choice.pop(field, None):
                    output.sign = "token"
                delta, index = choice.get("delta") or {}, choice.get("index")
                shows |= index not in opened or bool(choice.get("finish_reason") or choice.get("logprobs"))
                shows |= any(value for name, value in delta.items() if name != "role")
                opened.add(index)
            yield Output({}, sign="token") if output.sign == "token" and not shows else output

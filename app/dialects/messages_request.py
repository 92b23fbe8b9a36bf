"""A request of Anthropic's Messages, as a chat request."""

import json
from collections.abc import Iterator

from app.dialects import chat
from app.dialects.chat import Conversation, Part, Translation
from app.dialects.fields import Fields
from tasks.engine import Json

_AS_THEY_ARE = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k")
_TRANSLATED = ("messages", "system", "stop_sequences", "thinking", "output_config", "output_format")
_DROPPED = ("metadata", "cache_control", "context_management", "service_tier", "inference_geo", "speed")
_UNSUPPORTED = ("mcp_servers", "container", "response_format")
# Anthropic's servers run these. A model does without them, unless they are all that it was given.
_SERVER_TOOLS = ("web_search", "web_fetch", "tool_search", "advisor")
# Claude Code's first system block. It differs by conversation, and would keep them from sharing a cache.
_BILLING = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(body: Json) -> Translation:
    asked = Fields(body)
    for name in filter(body.get, _UNSUPPORTED):
        raise asked.unsupported(name)
    request = asked.only(*_AS_THEY_ARE) | {"messages": _messages(asked)} | _tools(asked)
    last = request["messages"][-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    if stops := asked.get("stop_sequences", list):
        request["stop"] = stops
    output = asked.inner("output_config")
    for shape in (asked.inner("output_format"), output.inner("format")):
        request |= {"response_format": chat.json_format(shape)} if shape.value else {}
    thinks = asked.inner("thinking").text("type") not in ("", "disabled")
    extra = chat.reasoning_fields(thinks, output.text("effort"))
    extra |= chat.unknown_fields(body, (*_AS_THEY_ARE, *_TRANSLATED, *_DROPPED, *_UNSUPPORTED))
    return Translation(request, extra, hides_reasoning=not thinks)


def _messages(asked: Fields) -> list[Json]:
    talk = Conversation()
    for block in asked.each("system", text_as="text"):
        if not block.text("text").startswith(_BILLING):
            talk.say("system", block.text("text"))
    for message in asked.each("messages"):
        role = message.need("role", str)
        if role not in ("user", "assistant", "system"):
            raise message.invalid("role", "must be user, assistant or system")
        for block in message.each("content", text_as="text"):
            _add(talk, role, block)
    if not (messages := talk.messages()):
        raise asked.invalid("messages", "must hold some content")
    return messages


def _add(talk: Conversation, role: str, block: Fields) -> None:
    kind = block.need("type", str)
    if kind == "thinking":
        talk.reason(block.text("thinking"))
    elif kind == "tool_use":
        arguments = json.dumps(block.get("input", dict) or {}, ensure_ascii=False)
        talk.call(block.need("id", str), block.need("name", str), arguments)
    elif kind == "tool_result":
        parts = [part for each in block.each("content", text_as="text") for part in _result_parts(each)]
        mark: list[Part] = ["The tool failed."] if block.get("is_error", bool) else []
        talk.result(block.need("tool_use_id", str), mark + parts)
    elif kind not in ("redacted_thinking", "server_tool_use") and not kind.endswith("_tool_result"):
        for part in _parts(block):
            talk.say(role, part)


def _result_parts(block: Fields) -> Iterator[Part]:
    """A result stays in the conversation, so refusing one would refuse every later turn."""
    if block.text("type") == "tool_reference":
        yield f"The tool {block.text('tool_name')} can be called now."
    elif block.text("type") == "document" and block.inner("source").text("type") not in ("text", "content"):
        yield "The tool gave a document that this model cannot read."
    else:
        yield from _parts(block)


def _parts(block: Fields) -> Iterator[Part]:
    kind, source = block.need("type", str), block.inner("source") if "content" not in block.value else block
    if kind == "text":
        yield block.need("text", str)
    elif kind == "image":
        yield chat.image(_url(source))
    elif kind == "search_result":
        yield from (block.text("title"), block.text("source"))
        yield from (each.text("text") for each in block.each("content"))
    elif kind != "document":
        raise block.unsupported("type")
    elif source.text("type") == "base64":
        yield {
            "type": "file",
            "file": {"filename": block.text("title") or "document.pdf", "file_data": _url(source)},
        }
    elif source.text("type") in ("text", "content"):
        yield from filter(None, (block.text("title"), block.text("context"), source.text("data")))
        for each in source.each("content", text_as="text"):
            yield from _parts(each)
    else:
        raise source.unsupported("type")


def _url(source: Fields) -> str:
    match source.need("type", str):
        case "base64":
            return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
        case "url":
            return source.need("url", str)
    raise source.unsupported("type")


def _tools(asked: Fields) -> Json:
    tools, dropped = [], {}
    for tool in asked.each("tools"):
        if tool.text("type").startswith(_SERVER_TOOLS):
            dropped[tool.text("name")] = tool
        elif tool.text("type") in ("", "custom"):
            schema, strict = tool.get("input_schema", dict), tool.get("strict", bool)
            tools.append(chat.function(tool.need("name", str), tool.text("description"), schema, strict))
        else:
            raise tool.unsupported("type")
    choice = asked.inner("tool_choice")
    for name, tool in dropped.items():
        if not tools or name == choice.get("name", str):
            raise tool.unsupported("type")
    if not tools:
        return {}
    fields: Json = {"tools": tools}
    if choice.text("type") == "tool":
        fields["tool_choice"] = chat.forced(choice.need("name", str))
    elif choice.value:
        if choice.text("type") not in _CHOICES:
            raise choice.invalid("type", "must be auto, any, tool or none")
        fields["tool_choice"] = _CHOICES[choice.text("type")]
    return fields | ({"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use", bool) else {})

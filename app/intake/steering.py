"""The fields of a body that steer an engine, and not just an answer. They are inferq's and the admin's."""

import hmac
from typing import Any

import msgspec

from app.intake.bodies import invalid
from app.intake.callers import Caller
from tasks.engine import Json
from tasks.runtime.errors import Refusal

# Each field of vLLM, SGLang or llama.cpp, with the values beside null that ask for nothing.
STEERING: dict[str, tuple[Any, ...]] = {
    # Order and placement
    "priority": (0,),
    "routed_dp_rank": (),
    "data_parallel_rank": (),
    "disagg_prefill_dp_rank": (),
    "id_slot": (-1,),
    "session_params": ({},),
    # Where a KV cache comes from
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "bootstrap_host": ("",),
    "bootstrap_port": (),
    "bootstrap_room": (),
    "extra_key": ("",),
    # Other weights
    "lora_path": ("", []),
    "lora": ([],),
    # Code and templates
    "chat_template": ("",),
    "vllm_xargs": ({},),
    "logits_processors": ([],),
    "custom_logit_processor": ("",),
    "custom_params": ({},),
    # Work that inferq cannot count, and an engine's internals
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "prompt_embeds": ([],),
    "input_ids": ([],),
    "n_cmpl": (1,),
    "stream_interval": (1,),
    "response_fields": ([],),
    "verbose": (False,),
    "return_prompt_text": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_meta_info": (False,),
}
# An engine aborts requests by these names, and inferq gives its own.
_REQUEST_NAMES = ("rid", "request_id")
ALLOWABLE = (*sorted(STEERING), "session_id")


def without_steering(body: Json, caller: Caller) -> Json:
    """`body` itself, if there is nothing to take out of it. Raises a Refusal."""
    if caller.admin:
        return body
    allowed = caller.key.allowed_fields if caller.key else ()
    given = [name for name in STEERING if body.get(name) is not None and name not in allowed]
    for name in given:
        if body[name] not in STEERING[name]:
            raise _not_allowed(name, name)
    options = body.get("chat_template_kwargs")
    if isinstance(options, dict) and options.get("chat_template") and "chat_template" not in allowed:
        raise _not_allowed("chat_template_kwargs.chat_template", "chat_template")
    dropped = {*given, *(name for name in _REQUEST_NAMES if name in body)}
    if dropped:
        body = {name: value for name, value in body.items() if name not in dropped}
    return body if "session_id" in allowed else _with_own_session(body, caller.owner)


def cache_salt(body: Json, caller: Caller) -> str | None:
    """Prompts share an engine's cache only if they have the same salt. A client's own parts it further."""
    own, key = body.get("cache_salt"), caller.key
    if own is not None and not isinstance(own, str):
        raise invalid("cache_salt", "`cache_salt` must be a string.")
    if not key and not own:
        return None
    sharers = ["team", key.team] if key and key.team else ["key", caller.owner]
    secret = key.cache_secret if key else ""
    return hmac.new(secret.encode(), msgspec.json.encode([*sharers, own or ""]), "sha256").hexdigest()[:32]


def _with_own_session(body: Json, owner: str) -> Json:
    session = body.get("session_id")
    if session is not None and not isinstance(session, str | int):
        raise invalid("session_id", "`session_id` must be a string.")
    # A retry brings a body that has been here before.
    if session in (None, "") or str(session).startswith(f"{owner}:"):
        return body
    return body | {"session_id": f"{owner}:{session}"}


def _not_allowed(param: str, name: str) -> Refusal:
    text = f"`{param}` steers the engine, so leave it out, or ask for a key made with `--allow-field {name}`."
    return Refusal(400, "field_not_allowed", text, param=param)

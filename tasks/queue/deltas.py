"""Puts the pieces of a streamed answer together, however the engine cut it up."""

from typing import Any

import msgspec

from tasks.engine import Json

# Strings that name something. All others in a delta are pieces of a longer text.
_NAMES = frozenset(("role", "id", "type", "format"))


class _Text(list[str]):
    """Pieces that are joined once, at the end."""


def merge(into: Json, name: str, value: Any, *, grows: bool) -> None:
    """Add one field of a piece. With `grows`, its strings extend the earlier ones."""
    old = into.get(name)
    if value is None or (value in ("", []) and old):
        into.setdefault(name, None)
    elif isinstance(value, dict):
        target = into[name] = old if isinstance(old, dict) else {}
        for inner, each in value.items():
            merge(target, inner, each, grows=grows)
    elif isinstance(value, list):
        # Content may come as parts in one piece and as a string in the next.
        items = into[name] = old if type(old) is list else _as_parts(old)
        for item in value:
            if grows and isinstance(item, dict):
                _merge_item(items, item, name)
            else:
                items.append(item)
    elif not (isinstance(value, str) and grows) or name in _NAMES:
        into[name] = value
    elif type(old) is list and old:
        _merge_item(old, {"type": "text", "text": value}, name)
    else:
        pieces = into[name] = old if isinstance(old, _Text) else _Text()
        # Some engines repeat a tool's name in every delta.
        if name != "name" or "".join(pieces) != value:
            pieces.append(value)


def joined(value: Any) -> Any:
    """What `merge` has built, as plain JSON."""
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, list):
        return [joined(item) for item in value]
    return {name: joined(each) for name, each in value.items()} if isinstance(value, dict) else value


def is_plain_text(part: Any) -> bool:
    """Whether a part of a message's content says no more than a string would."""
    return (
        isinstance(part, dict)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
        and not any(value for name, value in part.items() if name not in ("type", "text", "index"))
    )


def _as_parts(earlier: Any) -> list[Any]:
    return [{"type": "text", "text": earlier}] if isinstance(earlier, _Text) and any(earlier) else []


def _merge_item(items: list[Any], item: Json, field: str) -> None:
    target = call_of(items, item) if field == "tool_calls" else _part_of(items, item)
    if target is None:
        items.append(target := {})
    for name, value in item.items():
        # Some engines give each fragment an id of its own.
        if name != "id" or not target.get("id"):
            merge(target, name, value, grows=True)


def _part_of(parts: list[Any], piece: Json) -> Json | None:
    """The earlier part that a piece continues, if any."""
    # Without a number it can continue only the last one, and only if that is running text.
    numbered = "index" in piece
    if not numbered and piece.get("type") not in ("text", "thinking"):
        return None
    for part in reversed(parts if numbered else parts[-1:]):
        if (
            isinstance(part, dict)
            and part.get("index") == piece.get("index")
            and all(not piece.get(name) or part.get(name) in (None, piece[name]) for name in ("id", "type"))
        ):
            return part
    return None


def call_of(calls: list[Any], fragment: Json) -> Json | None:
    """The earlier tool call that a fragment continues, if any.

    Neither its index nor its id can tell alone: some engines number every call 0, some give all calls one
    id, and some give every fragment a new one.
    """
    index, given_id = fragment.get("index"), fragment.get("id")
    known = [call for call in calls if isinstance(call, dict) and index in (None, call.get("index"))]
    known = [call for call in known if given_id and call.get("id") == given_id] or known
    if not known:
        return None
    call: Json = known[-1]
    old, new = _function(call), _function(fragment)
    name, arguments = joined(old.get("name")), old.get("arguments")
    if not (name and new.get("name")):
        return call
    begun = any(arguments) if isinstance(arguments, _Text) else bool(arguments)
    if given_id and call.get("id") not in (None, "", given_id):
        return call if new["name"] == name and begun and not is_whole(arguments) else None
    if new["name"] != name:
        return None if begun else call  # a name may come in pieces, before the arguments
    return None if str(new.get("arguments")).lstrip().startswith("{") and is_whole(arguments) else call


def _function(call: Json) -> Json:
    found = call.get("function") or call.get("custom")
    return found if isinstance(found, dict) else {}


def is_whole(arguments: Any) -> bool:
    """Whether the pieces of a call's arguments make an object."""
    if not isinstance(arguments, list):
        return bool(arguments)
    if not next((piece.rstrip() for piece in reversed(arguments) if piece.strip()), "").endswith("}"):
        return False
    try:
        msgspec.json.decode("".join(arguments), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True

"""`inferq keys`: it talks to Redis, so it needs no gateway and no admin key."""

from typing import Any

import click
import msgspec

from app.cli.options import with_settings
from app.cli.tables import print_table
from app.keys import storage
from app.keys.usage import parse_day, usage_csv, usage_rows
from app.webhooks.storage import secret_of
from tasks.queue.apikeys import ApiKey
from tasks.queue.records import DEFAULT_OWNER, PRIORITIES, Limits
from tasks.redis.store import open_store
from tasks.runtime.settings import RedisSettings

_CLOSED = " From now on, the API and the pages need a key. `inferq signin` opens the dashboard."
_LIMIT = click.IntRange(1, storage.LARGEST_LIMIT)


@click.group("keys")
def command() -> None:
    """Manage API keys and see their usage."""


@command.command("create")
@click.argument("name")
@click.option(
    "--model", "models", multiple=True, metavar="ID", help="A model that it may use; by default all."
)
@click.option("--highest-class", type=click.Choice(PRIORITIES), default="interactive", show_default=True)
@click.option("--requests-per-minute", "--rpm", type=_LIMIT, metavar="N")
@click.option("--tokens-per-minute", "--tpm", type=_LIMIT, metavar="N", help="Prompt and answer together.")
@click.option("--concurrency", type=_LIMIT, metavar="N", help="Most jobs at once, queued ones included.")
@click.option("--team", metavar="NAME", help="The keys of a team share a prefix cache.")
@click.option(
    "--allow-field",
    "allowed_fields",
    multiple=True,
    metavar="NAME",
    help="A field that steers the engine and that it may send, such as lora_path.",
)
@click.option("--json", "as_json", is_flag=True)
@with_settings(redis=RedisSettings)
def create(as_json: bool, redis: RedisSettings, **fields: Any) -> None:
    """Make a key and print it, this once."""
    store = open_store(redis)
    first = not storage.list_keys(store)
    key, secret = storage.create_key(store, storage.KeyRequest(**fields))
    click.echo(msgspec.json.encode(storage.key_view(key, secret)) if as_json else secret)
    closed = _CLOSED if first else ""
    click.echo(f"Created {key.name} ({key.id}). Copy the key: it cannot be shown again.{closed}", err=True)


@command.command("list")
@click.option("--json", "as_json", is_flag=True)
@with_settings(redis=RedisSettings)
def list_(as_json: bool, redis: RedisSettings) -> None:
    """Show the keys, without their secrets."""
    keys = storage.list_keys(open_store(redis))
    if as_json:
        click.echo(msgspec.json.encode([storage.key_view(key) for key in keys]))
        return
    rows = [
        (
            key.id,
            key.name,
            key.team or "",
            "revoked" if key.revoked else "active",
            " ".join(key.models) or "all",
            *_limits(key),
            " ".join(key.allowed_fields),
        )
        for key in keys
    ]
    print_table(
        ("id", "name", "team", "state", "models", "class", "limits", "may send"), rows, "There is no key yet."
    )


@command.command("revoke")
@click.argument("key")
@with_settings(redis=RedisSettings)
def revoke(key: str, redis: RedisSettings) -> None:
    """Revoke KEY, an id or a name, and cancel its batches."""
    revoked = storage.revoke_key(open_store(redis), key)
    click.echo(f"Revoked {revoked.name} ({revoked.id}).")


@command.command("usage")
@click.argument("key", required=False)
@click.option(
    "--start", metavar="DAY", help="The first day (UTC), such as 2026-01-31; by default 30 days in all."
)
@click.option("--end", metavar="DAY", help="The last day; by default today.")
@click.option("--csv", "as_csv", is_flag=True)
@with_settings(redis=RedisSettings)
def usage(key: str | None, start: str | None, end: str | None, as_csv: bool, redis: RedisSettings) -> None:
    """Show requests and tokens by day, key and model."""
    store = open_store(redis)
    owner = key if key in (None, DEFAULT_OWNER) else storage.named_key(store, key).id
    rows = usage_rows(store, parse_day("--start", start), parse_day("--end", end), owner)
    if as_csv:
        for line in usage_csv(rows):
            click.echo(line.encode(), nl=False)
        return
    cells = [tuple(map(str, msgspec.structs.astuple(row))) for row in rows]
    headings = ("day", "id", "name", "model", "#requests", "#tokens in", "#tokens out")
    print_table(headings, cells, "No job ended then.")


@command.command("webhook-secret")
@click.argument("key", required=False)
@click.option("--replace", is_flag=True, help="Make a new one.")
@with_settings(redis=RedisSettings)
def webhook_secret(key: str | None, replace: bool, redis: RedisSettings) -> None:
    """Print the secret that signs KEY's webhooks; without KEY, those of the admin and of keyless clients."""
    store = open_store(redis)
    click.echo(secret_of(store, storage.named_key(store, key).id if key else DEFAULT_OWNER, replace=replace))


def _limits(key: ApiKey) -> tuple[str, str]:
    limits = key.limits or Limits()
    units = {"requests/min": limits.requests, "tokens/min": limits.tokens, "at once": limits.concurrency}
    return key.highest, ", ".join(f"{count} {unit}" for unit, count in units.items() if count) or "none"

"""`inferq rules`: the cluster's one set of rules for routing and history."""

import json

import click

from app.cli.options import with_settings
from app.intake.rules import as_settings, offer_rules, store_rules
from app.intake.settings import QueueSettings
from tasks.redis.store import open_store
from tasks.runtime.settings import RedisSettings, flag_name


@click.command("rules")
@click.option("--reset", is_flag=True, help="Return to the defaults.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings(redis=RedisSettings)
def command(reset: bool, as_json: bool, redis: RedisSettings) -> None:
    """Show the rules for routing and history. To change them, start a gateway with these flags."""
    store, defaults = open_store(redis), QueueSettings()
    shown = as_settings(store_rules(store, defaults) if reset else offer_rules(store, defaults))
    if as_json:
        click.echo(json.dumps(shown, indent=2))
        return
    for name, value in shown.items():
        click.echo(f"{flag_name(name):<18}{'not set' if value is None else value}")

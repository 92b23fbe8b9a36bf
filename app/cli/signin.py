"""`inferq signin`: it talks to Redis, and reads the data folder."""

from dataclasses import dataclass

import click

from app.cli.client import ClientSettings, gateway_url
from app.cli.options import with_settings
from app.keys.local_admin import read_local_key
from app.keys.sign_ins import sign_in_link
from tasks.redis.store import open_store
from tasks.runtime.datadir import data_dir
from tasks.runtime.errors import SetupError
from tasks.runtime.settings import RedisSettings, setting


@dataclass(frozen=True)
class SignInSettings:
    url: str | None = setting(None, "The gateway's address in your browser; by default this machine's.")
    admin_key: str | None = setting(None, "The gateway's admin key; by default the one in the data folder.")


@click.command("signin")
@with_settings(settings=SignInSettings, redis=RedisSettings)
def command(settings: SignInSettings, redis: RedisSettings) -> None:
    """Print a link that signs a browser in as the admin. It works once, within an hour."""
    folder = data_dir(redis.data_dir)
    if not (admin_key := settings.admin_key or read_local_key(folder)):
        raise SetupError(f"There is no admin key in {folder}: give the gateway's --data-dir or --admin-key.")
    url = gateway_url(ClientSettings(url=settings.url, data_dir=redis.data_dir))
    click.echo(sign_in_link(open_store(redis), url, admin_key))

from typing import Any

import click

from app.api.settings import GatewaySettings
from app.batches.settings import FileSettings
from app.cli.options import with_settings
from app.intake.settings import QueueSettings
from app.webhooks.settings import DestinationSettings
from tasks.logs import configure_logs
from tasks.settings import LogSettings, RedisSettings

WEB_SETTINGS: dict[str, type] = {
    "gateway": GatewaySettings,
    "queue": QueueSettings,
    "files": FileSettings,
    "destinations": DestinationSettings,
    "redis": RedisSettings,
    "logs": LogSettings,
}


@click.command("web")
@with_settings(**WEB_SETTINGS)
def command(**settings: Any) -> None:
    """Run the gateway: the API, the web form and the dashboard."""
    from app.api.server import serve
    from tasks.store import open_store

    def make_app() -> Any:
        from app.api.factory import create_app

        return create_app(*settings.values())

    configure_logs(settings["logs"])
    settings["gateway"].bind_host()
    open_store(settings["redis"]).close()
    serve(settings["gateway"], make_app)

from dataclasses import dataclass

from app.batches.settings import RunnerSettings
from app.intake.settings import QueueSettings
from app.webhooks.settings import DestinationSettings, WebhookSettings
from tasks.runtime.settings import LogSettings, RedisSettings, setting


@dataclass(frozen=True)
class ChoreSettings:
    chore_threads: int = setting(16, "Webhooks that one clock delivers at once.", least=1, most=256)
    chore_timeout: float = setting(30.0, "Seconds after which an unfinished chore counts as lost.", least=0.1)


# The clock loads them and hands them to its child.
CHORE_SETTINGS: dict[str, type] = {
    "chores": ChoreSettings,
    "runner": RunnerSettings,
    "webhooks": WebhookSettings,
    "destinations": DestinationSettings,
    "queue": QueueSettings,
    "redis": RedisSettings,
    "logs": LogSettings,
}

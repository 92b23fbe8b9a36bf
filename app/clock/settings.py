from dataclasses import dataclass

from app.batches.settings import RunnerSettings
from app.intake.settings import QueueSettings
from app.webhooks.settings import ChoreSettings, DestinationSettings, WebhookSettings
from tasks.runtime.settings import LogSettings, RedisSettings, setting

# What a clock hands on to its child process, app.background.
CHORE_SETTINGS: dict[str, type] = {
    "chores": ChoreSettings,
    "runner": RunnerSettings,
    "webhooks": WebhookSettings,
    "destinations": DestinationSettings,
    "queue": QueueSettings,
    "redis": RedisSettings,
    "logs": LogSettings,
}


@dataclass(frozen=True)
class ClockSettings:
    clock_lease: float = setting(
        3.0, "Seconds after which another clock replaces a silent leader.", least=0.1
    )
    health_interval: float = setting(5.0, "Seconds between a node's health probes.", least=0.02)
    health_timeout: float = setting(5.0, "Seconds that a node has to answer a probe.", least=0.02)
    health_failures: int = setting(3, "Failed probes in a row that make a node unhealthy.", least=1)
    health_successes: int = setting(2, "Passed probes in a row that make it healthy again.", least=1)

import ipaddress
from dataclasses import dataclass

from tasks.runtime.errors import SetupError
from tasks.runtime.settings import setting

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class DestinationSettings:
    webhook_allow: tuple[str, ...] = setting(
        (), "A private address or network, such as 10.0.0.0/8, that webhooks may go to."
    )

    def __post_init__(self) -> None:
        self.networks()

    def networks(self) -> list[Network]:
        try:
            return [ipaddress.ip_network(each, strict=False) for each in self.webhook_allow]
        except ValueError as error:
            raise SetupError(f"--webhook-allow takes addresses and networks, not names: {error}.") from None


@dataclass(frozen=True)
class WebhookSettings:
    webhook_timeout: float = setting(
        10.0, "Seconds that a webhook's receiver has to answer.", least=0.05, most=300
    )
    webhook_tries: int = setting(10, "Deliveries of one webhook before it is given up.", least=1, most=30)
    webhook_backoff: float = setting(
        5.0, "Seconds before the second delivery; each wait triples.", least=0.01
    )


@dataclass(frozen=True)
class ChoreSettings:
    chore_threads: int = setting(16, "Webhooks that one clock delivers at once.", least=1, most=256)
    chore_timeout: float = setting(
        30.0, "Seconds after which a silent clock's webhooks go to another.", least=0.1
    )

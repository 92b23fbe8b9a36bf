import ipaddress
import os
import socket
from dataclasses import dataclass

from tasks.runtime.errors import SetupError
from tasks.runtime.settings import setting


def on_heroku() -> bool:
    return "DYNO" in os.environ


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class GatewaySettings:
    host: str | None = setting(None, "Address to bind: 127.0.0.1, or on Heroku every interface.")
    port: int = setting(8000, "Port to bind.", env="PORT", least=1, most=65535)
    processes: int = setting(1, "Web processes.", env="WEB_CONCURRENCY", least=1)
    admin_key: str | None = setting(
        None, "Key for every route. Without it, the gateway serves loopback only and makes its own."
    )
    allow_host: tuple[str, ...] = setting((), "A host name that may reach a gateway with no admin key.")
    max_streams: int = setting(10_000, "Most open responses in one web process.", least=1)
    keepalive: float = setting(
        10.0, "Seconds of silence before a stream gets headers or a comment.", least=0.01
    )
    pad_after: float | None = setting(
        None, "Seconds before a non-streaming answer gets headers and whitespace; 20 on Heroku.", least=0.01
    )
    web_drain_timeout: int = setting(20, "Seconds that a stopping gateway gives its open responses.", least=1)

    def bind_host(self) -> str:
        host = self.host or ("0.0.0.0" if on_heroku() else "127.0.0.1")
        if not self.admin_key and not is_loopback(host):
            raise SetupError(
                f"Serving on {host} needs an admin key: set INFERQ_ADMIN_KEY to a long random text."
            )
        return host

    def check_address(self) -> str:
        """The host to bind, once it has been seen that the port can be had there."""
        host = self.bind_host().strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            socket.create_server((host, self.port), family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0].lower()
            raise SetupError(
                f"Cannot listen on {host}:{self.port} ({cause}): choose another --port or --host."
            ) from None
        return host

    def padding(self) -> float | None:
        return self.pad_after or (20.0 if on_heroku() else None)

"""Where a webhook may go. Clients choose the URL, so it must not lead into the operator's own network."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from urllib3.util import parse_url

from app.intake.bodies import invalid
from app.webhooks.settings import Network

LONGEST_URL = 2048
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PUBLIC_V6 = ipaddress.ip_network("2000::/3")
# Older Pythons count parts of these as global.
_SPECIAL = [ipaddress.ip_network(each) for each in ("192.0.0.0/24", "2001::/23")]


def is_allowed(address: str, allowed: Sequence[Network]) -> bool:
    """Whether an IP address is public, or in a network that the operator has allowed."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address) and not any(ip in network for network in allowed):
        # These forms are delivered to the IPv4 address inside them.
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    if any(ip in network for network in allowed):
        return True
    if ip.is_multicast or any(ip in network for network in _SPECIAL):
        return False
    return ip.is_global and (ip.version == 4 or ip in _PUBLIC_V6)


def check_url(url: str | None, allowed: Sequence[Network]) -> None:
    """Tells a client early what can be told without DNS. The check that counts is made on connecting."""
    if url is None:
        return
    try:
        parts = parse_url(url)
        usable = parts.scheme in ("http", "https") and parts.host and urlsplit(url).port != 0
    except ValueError:
        usable = False
    if not usable or len(url) > LONGEST_URL or not url.isprintable() or " " in url:
        raise invalid(
            "webhook_url", f"`webhook_url` must be an http or https URL of up to {LONGEST_URL} characters."
        )
    if parts.auth is not None:
        raise invalid("webhook_url", "`webhook_url` may hold no user or password: verify the signature.")
    host = str(parts.host).strip("[]").rstrip(".")
    addresses = ["127.0.0.1", "::1"] if host.rpartition(".")[2] == "localhost" else [host]
    try:
        refused = not any(is_allowed(each, allowed) for each in addresses)
    except ValueError:  # a name
        return
    if refused:
        raise invalid(
            "webhook_url", f"{host} is not a public address. The operator can allow it with --webhook-allow."
        )

"""The HTTP client of the commands that go through the gateway."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from app.cli.local.folder import running_url
from app.keys.local_admin import read_local_key
from tasks.runtime.datadir import data_dir
from tasks.runtime.errors import Refusal, SetupError
from tasks.runtime.settings import load, setting

CONNECT_TIMEOUT = 5.0
# The gateway sends keep-alives on a waiting stream, so this much silence means that it has gone.
READ_TIMEOUT = 120.0


@dataclass(frozen=True)
class ClientSettings:
    url: str | None = setting(
        None, "The gateway; by default that of the running `inferq up`, else this machine on PORT or 8000."
    )
    api_key: str | None = setting(
        None,
        "API key; by default INFERQ_ADMIN_KEY, or that of the running `inferq up`.",
        env="INFERQ_ADMIN_KEY",
    )
    data_dir: str | None = setting(None, "Folder of the `inferq up` to look for.")


@dataclass(frozen=True)
class _LocalPort:
    port: int = setting(8000, "", env="PORT", least=1, most=65535)


class Disconnected(Refusal):
    """The gateway was not reached, or its answer broke off. The request may have been taken."""

    def __init__(self, message: str) -> None:
        super().__init__(503, "gateway_unreachable", message)


class Client:
    """Every failure is a `Refusal` that holds one plain sentence."""

    def __init__(self, settings: ClientSettings) -> None:
        self.url = gateway_url(settings)
        self._session = requests.Session()
        # A proxy from the environment cannot reach this machine's loopback.
        self._session.trust_env = urlsplit(self.url).hostname not in ("127.0.0.1", "::1", "localhost")
        if key := settings.api_key or _key_of_up(self.url, data_dir(settings.data_dir)):
            if not (key.isascii() and key.isprintable()):
                raise SetupError("The API key holds a character that no key has: copy it again.")
            self._session.auth = _Bearer(key)

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Takes the options of `requests.request`, and returns only a 2xx response."""
        options.setdefault("timeout", (CONNECT_TIMEOUT, READ_TIMEOUT))
        try:
            response = self._session.request(method, self.url + path, allow_redirects=False, **options)
            if response.status_code >= 300:
                raise self._refusal(response)
        except requests.exceptions.SSLError:
            raise Refusal(
                502,
                "tls",
                f"TLS with {self.url} failed: check the URL, or name its CA in REQUESTS_CA_BUNDLE.",
            ) from None
        except requests.RequestException:
            raise Disconnected(
                f"No gateway answers at {self.url}: start one with `inferq up`, or give its --url."
            ) from None
        return response

    def json(self, method: str, path: str, **options: Any) -> Any:
        response = self.request(method, path, **options)
        return self._decode(response.content)

    def events(self, response: requests.Response) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed response. It returns only after `[DONE]`; an error event is raised."""
        try:
            with response:
                for line in response.iter_lines(chunk_size=None):
                    if not line.startswith(b"data:"):
                        continue
                    if line[5:].strip() == b"[DONE]":
                        return
                    chunk = self._decode(line[5:])
                    if chunk.get("error"):
                        raise _from_error(502, chunk["error"])
                    yield chunk
        except requests.RequestException:
            pass
        raise Disconnected(f"The answer from {self.url} broke off.")

    def only_model(self) -> str:
        """The model to use when the user named none: the only one, or the only one that has nodes."""
        cards = self.json("GET", "/v1/models").get("data", [])
        for choice in (cards, [card for card in cards if card.get("slots")]):
            if len(choice) == 1:
                return str(choice[0]["id"])
        names = [printable(card["id"]) for card in cards]
        if not names:
            raise Refusal(404, "model_not_found", f"{self.url} serves no model yet: start a worker.")
        raise Refusal(400, "model_required", f"Choose a model with --model: {', '.join(names)}.")

    def _decode(self, text: bytes) -> dict[str, Any]:
        try:
            if isinstance(value := json.loads(text), dict):
                return value
        except ValueError:
            pass
        raise Refusal(
            502, "not_a_gateway", f"{self.url} does not answer like an inferq gateway: check --url."
        )

    def _refusal(self, response: requests.Response) -> Refusal:
        status = response.status_code
        try:
            refusal = _from_error(status, response.json()["error"])
        except (ValueError, TypeError, KeyError):
            moved = f" to {response.headers['Location']}" if response.is_redirect else ""
            text = f"{self.url} answered {status} {response.reason}{moved}: check --url."
            refusal = Refusal(status, "http_error", printable(text))
        if status == 401 and not self._session.auth:
            refusal = Refusal(
                status, refusal.code, f"{self.url} needs a key: give --api-key or INFERQ_API_KEY."
            )
        if (wait := response.headers.get("Retry-After", "")).isdecimal():
            refusal.retry_after = float(wait)
        return refusal


def gateway_url(settings: ClientSettings) -> str:
    return _base_url(
        settings.url
        or running_url(data_dir(settings.data_dir))
        or f"http://127.0.0.1:{load(_LocalPort).port}"
    )


def _key_of_up(url: str, folder: Path) -> str | None:
    """The data folder's admin key goes to the `inferq up` that runs on that folder, and to nobody else."""
    own, asked = urlsplit(running_url(folder) or ""), urlsplit(url.replace("//localhost:", "//127.0.0.1:"))
    return read_local_key(folder) if (own.scheme, own.netloc) == (asked.scheme, asked.netloc) else None


class _Bearer(requests.auth.AuthBase):
    """As an auth and not a header, so that a ~/.netrc entry cannot replace it."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Someone else's text, with the characters that would drive a terminal spelled out."""
    return text.translate(_CONTROLS)


def _from_error(status: int, error: Any) -> Refusal:
    fields = error if isinstance(error, dict) else {"message": error}
    message = printable(str(fields.get("message") or f"The gateway answered {status}."))
    return Refusal(status, str(fields.get("code") or "error"), message, param=fields.get("param"))


def _base_url(text: str) -> str:
    """Accepts what people paste: no scheme, or the `/v1` of an OpenAI base URL."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username:
        raise SetupError("--url must look like http://HOST:PORT or https://HOST, with no user or password.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"

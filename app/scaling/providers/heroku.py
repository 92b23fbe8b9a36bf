"""Workers as dynos, through Heroku's Platform API. A pool is a process type."""

import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import requests

from app.scaling.providers import Inventory, Member, Pool, ProviderError, ScaleRequest, targets
from app.scaling.settings import ScalerSettings
from tasks.engine import Role
from tasks.runtime.errors import SetupError

PROCESS_TYPES: dict[Role, str] = {"mixed": "worker", "prefill": "prefill", "decode": "decode"}
NOT_WORKERS = ("web", "clock", "scaler", "bridge", "release", "run")
# An account has 4,500 calls, of which 75 come back each minute. A pass takes two.
RESERVE = 100  # calls that are left for the account's other users, and for changes
_MOST_PAGES = 100


class HerokuProvider:
    interval = 5.0

    def __init__(self, settings: ScalerSettings, pause: float = 30.0) -> None:
        if not (settings.heroku_app and settings.heroku_api_key):
            raise SetupError("The heroku provider needs HEROKU_APP_NAME and HEROKU_API_KEY.")
        if not (settings.heroku_api_key.isascii() and settings.heroku_api_key.isprintable()):
            raise SetupError("HEROKU_API_KEY holds characters that no token has.")
        self._url = f"{settings.heroku_url.rstrip('/')}/apps/{quote(settings.heroku_app, safe='')}"
        self._authorization = f"Bearer {settings.heroku_api_key}"
        self._session = requests.Session()
        self._session.auth = self._sign  # as `auth`, so that a ~/.netrc cannot replace it
        self._session.headers["Accept"] = "application/vnd.heroku+json; version=3"
        self._pause = pause
        self._paused_until = 0.0
        self._names: dict[str, str] = {}

    def read(self, pools: Sequence[Pool]) -> Inventory:
        if not pools:
            return Inventory({}, [])
        if time.monotonic() < self._paused_until:
            raise ProviderError("Heroku's rate limit is nearly spent; pausing")
        self._names, problems = targets(pools, PROCESS_TYPES)
        formation = {process["type"]: process["quantity"] for process in self._list("/formation")}
        counts, kinds = {}, {}
        for kind, name in self._names.items():
            if name in NOT_WORKERS or name not in formation:
                problems[kind] = f"the app has no worker process type named {name}"
            else:
                counts[kind], kinds[name] = formation[name], kind
        dynos = [dyno for dyno in self._list("/dynos") if dyno["type"] in kinds]
        members = [_member(dyno, kinds[dyno["type"]], formation[dyno["type"]]) for dyno in dynos]
        # Dynos of the Fir generation have no number.
        unnumbered = any(member.rank is None for member in members)
        return Inventory(counts, members, problems=problems, picks_blindly=unnumbered)

    def submit(self, request: ScaleRequest) -> None:
        updates = [{"type": self._names[kind], "quantity": count} for kind, count in request.counts.items()]
        self._call("PATCH", "/formation", json={"updates": updates})
        for member in request.delete:
            # A lower quantity removes the highest numbers. Any other dyno can only be restarted.
            if member.status == "failed" and (member.rank or 0) <= request.counts[member.type]:
                self._call("DELETE", f"/dynos/{quote(member.address, safe='')}")

    def close(self) -> None:
        self._session.close()

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self._authorization
        return request

    def _list(self, path: str) -> list[dict[str, Any]]:
        found, page = [], "id ..; max=1000"
        for _ in range(_MOST_PAGES):
            response = self._call("GET", path, headers={"Range": page})
            try:
                found += response.json()
            except ValueError:
                raise ProviderError(f"Heroku's answer to GET {path} is not JSON") from None
            if not (page := response.headers.get("Next-Range", "")):
                return found
        raise ProviderError(f"Heroku's list at {path} does not end")

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            response = self._session.request(method, self._url + path, timeout=10, **options)
        except requests.RequestException as error:
            raise ProviderError(f"Heroku did not answer: {type(error).__name__}") from None
        remaining = response.headers.get("RateLimit-Remaining", "")
        if response.status_code == 429 or (remaining.isdigit() and int(remaining) < RESERVE):
            self._paused_until = time.monotonic() + self._pause
        if not response.ok:
            raise ProviderError(
                f"Heroku answered {method} {path} with {response.status_code}: {response.text[:200]}"
            )
        return response


def _member(dyno: dict[str, Any], kind: str, quantity: int) -> Member:
    name, state = dyno["name"], dyno["state"]
    number = name.rpartition(".")[2]
    rank = int(number) if number.isdigit() else None
    if rank is not None and rank > quantity:
        return Member(dyno["id"], kind, name, "deleting", rank=rank)
    if state == "crashed":
        return Member(dyno["id"], kind, name, "failed", rank=rank, detail=f"dyno {name} crashed")
    return Member(dyno["id"], kind, name, "running" if state == "up" else "starting", rank=rank)

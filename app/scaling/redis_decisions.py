"""The handshake's decision store on Redis, for clusters without etcd."""

import contextlib
import json
from collections.abc import Iterator, Mapping

import redis

from app.scaling.handshake import DecisionStoreDown

_CHANGES_LIFETIME = 3600

# KEYS: the namespace's hash, the change stream. ARGV: values, expected values (false: absent), lifetime.
_WRITE = """#!lua flags=allow-oom
for key, old in pairs(cjson.decode(ARGV[2])) do
  if redis.call('HGET', KEYS[1], key) ~= old then return 0 end
end
for key, value in pairs(cjson.decode(ARGV[1])) do redis.call('HSET', KEYS[1], key, value) end
redis.call('XADD', KEYS[2], 'MAXLEN', 1, '*', 'changed', KEYS[1])
redis.call('EXPIRE', KEYS[2], ARGV[3])
return 1
"""
_READ = """#!lua flags=no-writes
local last = redis.call('XREVRANGE', KEYS[2], '+', '-', 'COUNT', 1)[1]
return {last and last[1] or '0-0', redis.call('HGETALL', KEYS[1])}
"""


class RedisDecisions:
    """A hash for each namespace. Revisions are the ids of one stream, which only wakes watchers."""

    def __init__(self, client: redis.Redis, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._changes = f"{prefix}changes"
        self._read = client.register_script(_READ)
        self._write = client.register_script(_WRITE)

    def read(self, namespace: str) -> tuple[dict[str, str], str]:
        with _answering():
            revision, flat = self._read([self._key(namespace), self._changes])
        texts = [each.decode("latin-1") for each in flat]  # any bytes, and back again for a comparison
        return dict(zip(texts[::2], texts[1::2], strict=True)), revision.decode()

    def write(
        self, namespace: str, values: Mapping[str, str], unless_changed: Mapping[str, str | None]
    ) -> bool:
        expected = {key: False if old is None else old for key, old in unless_changed.items()}
        arguments = [
            json.dumps(each, ensure_ascii=False).encode("latin-1") for each in (dict(values), expected)
        ]
        with _answering():
            return bool(self._write([self._key(namespace), self._changes], [*arguments, _CHANGES_LIFETIME]))

    def watch(self, revisions: Mapping[str, str], timeout: float) -> None:
        oldest = min(revisions.values(), key=lambda revision: [int(part) for part in revision.split("-")])
        # A blocking read has to end before the socket's timeout does.
        longest = (self._client.get_connection_kwargs().get("socket_timeout") or 2) / 2
        with _answering():
            self._client.xread({self._changes: oldest}, block=max(1, int(1000 * min(timeout, longest))))

    def clear(self, namespace: str) -> None:
        with _answering():
            self._client.delete(self._key(namespace))

    def close(self) -> None:
        """The client is its owner's to close."""

    def _key(self, namespace: str) -> str:
        return f"{self._prefix}handshake:{namespace}"


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise DecisionStoreDown(f"Redis failed: {error}") from error

"""The decision store on etcd, under `v1/{namespace}/planner/`. Import it only when etcd is used."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from app.scaling.handshake import DecisionStoreDown
from app.scaling.settings import EtcdSettings
from tasks.runtime.errors import SetupError

# etcd3's generated code loads only on protobuf's Python implementation, which is chosen when protobuf is
# first imported. Child processes, such as engines, must not inherit that choice.
_VARIABLE = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"
_before = os.environ.get(_VARIABLE)
os.environ[_VARIABLE] = "python"
try:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import etcd3
        import grpc
finally:
    if _before is None:
        del os.environ[_VARIABLE]
    else:
        os.environ[_VARIABLE] = _before

_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class EtcdDecisions:
    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._endpoints = [_endpoint(url) for url in (settings.etcd_url or "").split(",")]
        self._client: Any = None
        files = {
            "--etcd-ca": settings.etcd_ca,
            "--etcd-cert": settings.etcd_cert,
            "--etcd-key": settings.etcd_key,
        }
        for flag, path in files.items():
            if path and not os.access(path, os.R_OK):
                raise SetupError(f"{flag}: {path} cannot be read.")
        if bool(settings.etcd_cert) != bool(settings.etcd_key):
            raise SetupError("--etcd-cert and --etcd-key go together.")

    def read(self, namespace: str) -> tuple[dict[str, str], str]:
        prefix = _prefix(namespace)
        with self._connected() as client:
            found = client.get_prefix_response(prefix)
        values = {_text(pair.key[len(prefix) :]): _text(pair.value) for pair in found.kvs}
        return values, str(found.header.revision)

    def write(
        self, namespace: str, values: Mapping[str, str], unless_changed: Mapping[str, str | None]
    ) -> bool:
        prefix = _prefix(namespace)
        with self._connected() as client:
            step = client.transactions
            checks = [
                step.version(prefix + key) == 0
                if old is None
                else step.value(prefix + key) == old.encode("latin-1")
                for key, old in unless_changed.items()
            ]
            puts = [step.put(prefix + key, value) for key, value in values.items()]
            return bool(client.transaction(compare=checks, success=puts, failure=[])[0])

    def watch(self, revisions: Mapping[str, str], timeout: float) -> None:
        rpc, deadline = etcd3.etcdrpc, time.monotonic() + timeout
        requests = []
        for namespace, revision in revisions.items():
            key = _prefix(namespace).encode()
            create = rpc.WatchCreateRequest(
                key=key, range_end=etcd3.utils.increment_last_byte(key), start_revision=int(revision) + 1
            )
            requests.append(rpc.WatchRequest(create_request=create))
        with self._connected() as client:
            # Not etcd3's own watcher, whose thread spins while etcd is down and never ends.
            stream = rpc.WatchStub(client.channel).Watch(iter(requests), timeout, metadata=client.metadata)
            try:
                for answer in stream:
                    if answer.events or answer.compact_revision:
                        return
                    if answer.canceled:
                        raise DecisionStoreDown(f"etcd refused a watch: {answer.cancel_reason}")
            except grpc.RpcError:
                # Either side may end the stream at its deadline, and etcd gives that no code of its own.
                if time.monotonic() < deadline - 0.01:
                    raise
            finally:
                stream.cancel()

    def clear(self, namespace: str) -> None:
        with self._connected() as client:
            client.delete_prefix(_prefix(namespace))

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        """After any failure the next call dials the next endpoint, and signs in again."""
        endpoint = self._endpoints[0]
        try:
            self._client = self._client or self._dial(endpoint)
            yield self._client
        except (etcd3.exceptions.Etcd3Exception, grpc.RpcError) as error:
            self.close()
            self._endpoints.append(self._endpoints.pop(0))
            cause = (
                error.details() if isinstance(error, grpc.RpcError) else str(error) or type(error).__name__
            )
            raise DecisionStoreDown(f"etcd at {endpoint.netloc.rpartition('@')[2]} failed: {cause}") from None

    def _dial(self, endpoint: SplitResult) -> Any:
        settings, host = self._settings, endpoint.hostname or ""
        tls = {}
        if endpoint.scheme == "https":
            from requests.utils import DEFAULT_CA_BUNDLE_PATH

            ca = settings.etcd_ca or DEFAULT_CA_BUNDLE_PATH
            tls = {"ca_cert": ca, "cert_cert": settings.etcd_cert, "cert_key": settings.etcd_key}
        client = etcd3.client(
            host=f"[{host}]" if ":" in host else host,
            port=endpoint.port or 2379,
            timeout=settings.etcd_timeout,
            user=unquote(endpoint.username) if endpoint.username else None,
            password=unquote(endpoint.password or "") if endpoint.username else None,
            grpc_options=_GRPC_OPTIONS,
            **tls,
        )
        # etcd3 sends its token both as metadata and as call credentials, which gRPC may refuse without TLS.
        client.call_credentials = None
        return client


def _endpoint(url: str) -> SplitResult:
    url = url.strip()
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https", "etcd") and parts.hostname and parts.port != 0:
            return parts
    raise SetupError("ETCD_URL must look like http://HOST:2379; separate several with commas.")


def _prefix(namespace: str) -> str:
    return f"v1/{namespace}/planner/"


def _text(raw: bytes) -> str:
    return raw.decode("latin-1")  # any bytes, and back again for a comparison

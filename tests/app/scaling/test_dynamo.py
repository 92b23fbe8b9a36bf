"""Against NVIDIA Dynamo's own connector. DYNAMO_PYTHON names a Python that has ai-dynamo-runtime."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from app.scaling import models
from app.scaling.declaration import parse_spec
from app.scaling.planner import Planner
from app.scaling.scaler import Scaler
from app.scaling.settings import PlannerSettings, ScalerSettings
from app.scaling.status import overview
from tests.app.scaling.support import Cloud
from tests.support import until

pytestmark = pytest.mark.optin

SPLIT = {"pools": {"prefill": {"min": 1, "max": 5}, "decode": {"min": 2, "max": 5}}}


@contextlib.contextmanager
def dynamo(etcd, side, namespace):
    """Yields a function that reads the next line that dynamo_peer.py prints."""
    hosts = dict.fromkeys(
        ["DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_SYSTEM_HOST"], "127.0.0.1"
    )
    command = [
        os.environ.get("DYNAMO_PYTHON", sys.executable),
        "-P",
        Path(__file__).with_name("dynamo_peer.py"),
    ]
    env = {**os.environ, **hosts, "ETCD_ENDPOINTS": etcd.url}
    with subprocess.Popen(
        [*command, side, namespace], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as peer:
        try:
            yield lambda: json.loads(next(line for line in peer.stdout if line.startswith(b"[")))
        finally:
            peer.kill()


def test_dynamos_client_consumes_our_decisions(store, etcd_server):
    namespace = models.declare(store, "m", parse_spec(SPLIT)).namespace
    planner = Planner(store, PlannerSettings(etcd_url=etcd_server.url))
    planner.run(0)
    with dynamo(etcd_server, "client", namespace) as said:
        assert said() == [0, 1, 2]
        models.pin(store, "m", {"decode": 4})
        planner.run(1)
        assert said() == [1, 1, 4]
        planner.run(2)
    (model,) = overview(store).models
    assert (model.decision_id, model.unacknowledged_for) == (1, None)


def test_our_scaler_obeys_dynamos_coordinator(store, etcd_server):
    namespace = models.declare(store, "m", parse_spec(SPLIT)).namespace
    cloud = Cloud(store)
    scaler = Scaler(store, "cloud", cloud, ScalerSettings(etcd_url=etcd_server.url))
    with dynamo(etcd_server, "coordinator", namespace) as said:
        for prefill, decode in [(2, 3), (2, 1)]:
            wanted = {f"{namespace}/prefill": prefill, f"{namespace}/decode": decode}
            until(lambda wanted=wanted: scaler.run() or cloud.counts == wanted)
            cloud.arrive()
            scaler.run()
            assert said() == ["completed", prefill, decode]

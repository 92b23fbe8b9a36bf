"""Against a real API server and controller manager, from conda-forge's kubernetes-server on PATH.

There is no kubelet, so the test sets the pods' status. The provider has only the manifests' permissions.
"""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from app.scaling.providers import ProviderError
from app.scaling.providers.kubernetes import KubernetesProvider
from app.scaling.settings import ScalerSettings
from tests.app.scaling.support import Passes, make_certificate, pool
from tests.support import free_port, until

pytestmark = pytest.mark.optin

MANIFESTS = Path(__file__).parents[3] / "deploy" / "kubernetes"
CORE = "/api/v1/namespaces/default"


class Kubernetes:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", str(folder / "tls.crt")

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": "Bearer admin-token", "Content-Type": f"application/{kind}"}
        response = requests.request(
            method, self.url + path, json=body, headers=headers, verify=self.certificate
        )
        assert response.ok, response.text
        return response

    def ready(self):
        with contextlib.suppress(AssertionError, requests.ConnectionError):
            return self.call("GET", "/readyz") and self.call("GET", CORE)

    def config(self, token):
        path = self.folder / f"config{len(token)}"
        parts = {
            "cluster": {"server": self.url, "certificate-authority": self.certificate},
            "user": {"token": token},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{name}s": [{"name": "test", name: part}] for name, part in parts.items()}
        path.write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config})
        )
        return str(path)

    def pods(self):
        found = self.call("GET", f"{CORE}/pods?labelSelector=app.kubernetes.io/component=worker").json()
        return sorted(pod["metadata"]["name"] for pod in found["items"])

    def set_phase(self, pod, phase):
        self.call("PATCH", f"{CORE}/pods/{pod}/status", {"status": {"phase": phase}})


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory, etcd_server):
    assert shutil.which("kube-apiserver"), "put conda-forge's kubernetes-server on PATH"
    folder = tmp_path_factory.mktemp("kubernetes")
    cluster = Kubernetes(folder)
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\n")
    make_certificate(folder)
    api_server = f"""kube-apiserver --etcd-servers={etcd_server.url} --secure-port={cluster.port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens
        --authorization-mode=RBAC
        --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key
        --service-account-issuer={cluster.url} --service-cluster-ip-range=10.0.0.0/24"""
    controllers = f"""kube-controller-manager --kubeconfig={cluster.config("admin-token")} --secure-port=0
        --leader-elect=false --controllers=deployment,replicaset,serviceaccount"""
    with contextlib.ExitStack() as stack:
        for command in (api_server, controllers):
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder))
            stack.callback(process.kill)
            until(cluster.ready, 120)
        for name in yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())["resources"]:
            for manifest in yaml.safe_load_all((MANIFESTS / name).read_text()):
                root = "api" if manifest["apiVersion"] == "v1" else "apis"
                path = f"/{root}/{manifest['apiVersion']}/namespaces/default/{manifest['kind'].lower()}s"
                cluster.call("POST", f"{path}?fieldValidation=Strict", manifest)
        yield cluster


def passes_on(kubernetes, *pools, account="inferq-scaler"):
    token = kubernetes.call("POST", f"{CORE}/serviceaccounts/{account}/token", {}).json()["status"]["token"]
    return Passes(KubernetesProvider(ScalerSettings(kube_config=kubernetes.config(token))), *pools)


def test_grow_shrink_and_replace(kubernetes):
    passes = passes_on(kubernetes)
    until(lambda: passes.run(4) and len(passes.inventory.members) == 4)
    assert not passes.run(4).done
    pods = kubernetes.pods()
    for pod in pods:
        kubernetes.set_phase(pod, "Running")
    passes.serve(dict.fromkeys(pods, 3))
    until(lambda: passes.run(4).done)

    for left, idle in [(3, pods[2]), (2, pods[0])]:
        passes.serve({idle: 0})
        until(lambda left=left: passes.run(left).done)
    assert passes.drained == [pods[2], pods[0]]
    assert kubernetes.pods() == [pods[1], pods[3]]

    kubernetes.set_phase(pods[1], "Failed")
    until(lambda: passes.run(2) and pods[1] not in kubernetes.pods() and len(kubernetes.pods()) == 2)
    assert pods[3] in kubernetes.pods()

    passes.workers.clear()
    until(lambda: passes.run(0).done and not kubernetes.pods())


def test_a_missing_deployment_and_missing_rights_are_named(kubernetes):
    assert "no Deployment named inferq-decode" in passes_on(kubernetes, pool(role="decode")).run(1).problem
    until(lambda: len(kubernetes.call("GET", f"{CORE}/serviceaccounts").json()["items"]) == 2)
    with pytest.raises(ProviderError, match=r"403.*cannot get resource"):
        passes_on(kubernetes, account="default").run(1)

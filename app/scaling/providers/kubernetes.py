"""Workers as pods. A pool is a Deployment, which is scaled through its scale subresource."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import urllib3

from app.scaling.providers import Inventory, Member, Pool, ProviderError, ScaleRequest, targets
from app.scaling.settings import ScalerSettings
from tasks.engine import Role
from tasks.runtime.errors import SetupError

DEPLOYMENTS: dict[Role, str] = {
    "mixed": "inferq-worker",
    "prefill": "inferq-prefill",
    "decode": "inferq-decode",
}
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class KubernetesProvider:
    interval = 2.0

    def __init__(self, settings: ScalerSettings) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise SetupError("The kubernetes provider needs inferq's `kubernetes` extra.") from None
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not settings.kube_config:
                config.load_incluster_config(configuration)  # it reads the token again as it rotates
                current = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(settings.kube_config, client_configuration=configuration)
                current = config.list_kube_config_contexts(settings.kube_config)[1]["context"].get(
                    "namespace"
                )
        except (config.ConfigException, OSError) as error:
            raise SetupError(f"Kubernetes is not configured: {error}") from None
        configuration.retries = 0
        api = client.ApiClient(configuration)
        self._apps, self._core = client.AppsV1Api(api), client.CoreV1Api(api)
        self._refusal = client.ApiException
        self._namespace = settings.kube_namespace or current or "default"
        self._names: dict[str, str] = {}
        self._counts: dict[str, int] = {}

    def read(self, pools: Sequence[Pool]) -> Inventory:
        self._names, problems = targets(pools, DEPLOYMENTS)
        self._counts, members, settled = {}, [], True
        for kind, name in self._names.items():
            deployment = self._call(self._apps.read_namespaced_deployment, name=name)
            if deployment is None:
                problems[kind] = f"the namespace {self._namespace} has no Deployment named {name}"
                continue
            self._counts[kind] = deployment["spec"]["replicas"]
            settled &= (
                deployment["status"].get("observedGeneration", 0) >= deployment["metadata"]["generation"]
            )
            pods = self._call(
                self._core.list_namespaced_pod, label_selector=_selector(deployment["spec"]["selector"])
            )
            members += [pod_member(pod, kind) for pod in pods["items"] if _belongs(pod, name)]
        return Inventory(dict(self._counts), members, settled, problems)

    def submit(self, request: ScaleRequest) -> None:
        for kind, count in request.counts.items():
            pods = [member for member in request.delete if member.type == kind]
            # The cost comes first, so that the controller has it when it picks the pods that go.
            for pod in pods:
                cheapest = {"metadata": {"annotations": {DELETION_COST: str(-(2**31) + 1)}}}
                self._call(self._core.patch_namespaced_pod, name=pod.address, body=cheapest)
            if count != self._counts[kind]:
                scale = self._apps.patch_namespaced_deployment_scale
                self._call(scale, name=self._names[kind], body={"spec": {"replicas": count}})
            for pod in pods:
                if pod.status == "failed":
                    self._call(self._core.delete_namespaced_pod, name=pod.address)

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """The answer as plain JSON; None if the object does not exist."""
        try:
            response = method(
                namespace=self._namespace, _preload_content=False, _request_timeout=10, **arguments
            )
            return json.loads(response.data)
        except self._refusal as error:
            if error.status == 404:
                return None
            cause = error.reason
            with contextlib.suppress(ValueError, TypeError, KeyError):
                cause = json.loads(error.body)["message"]
            raise ProviderError(f"Kubernetes answered {error.status}: {cause}") from None
        except urllib3.exceptions.HTTPError as error:
            raise ProviderError(f"Kubernetes did not answer: {error}") from None


def _selector(selector: dict[str, Any]) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        terms.append(_OPERATORS[term["operator"]].format(term["key"], ",".join(term.get("values", []))))
    return ",".join(terms)


def _belongs(pod: dict[str, Any], deployment: str) -> bool:
    """Selectors may overlap, but a Deployment's ReplicaSets bear its name."""
    metadata = pod["metadata"]
    replica_set = f"{deployment}-{metadata.get('labels', {}).get('pod-template-hash')}"
    return any(owner["name"] == replica_set for owner in metadata.get("ownerReferences", []))


def pod_member(pod: dict[str, Any], kind: str) -> Member:
    uid, name, status = pod["metadata"]["uid"], pod["metadata"]["name"], pod["status"]
    if "deletionTimestamp" in pod["metadata"]:
        return Member(uid, kind, name, "deleting")
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    causes = [each["state"].get("waiting", {}).get("reason") for each in containers]
    causes += [each.get("message") for each in status.get("conditions", []) if each["type"] == "PodScheduled"]
    cause = next(filter(None, [*causes, status.get("reason")]), None)
    if status["phase"] in ("Failed", "Succeeded") or "CrashLoopBackOff" in causes:
        return Member(uid, kind, name, "failed", detail=f"pod {name} failed: {cause or status['phase']}")
    running = status["phase"] == "Running"
    return Member(
        uid, kind, name, "running" if running else "starting", detail=cause and f"pod {name}: {cause}"
    )

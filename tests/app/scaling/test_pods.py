"""Reading a pod's state, which needs no cluster."""

from app.scaling.providers.kubernetes import pod_member


def test_a_pod_whose_init_container_keeps_crashing_has_failed():
    status = {
        "phase": "Pending",
        "initContainerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}],
        "containerStatuses": [{"state": {"waiting": {"reason": "PodInitializing"}}}],
    }
    member = pod_member({"metadata": {"uid": "1", "name": "p"}, "status": status}, "m/mixed")
    assert (member.status, member.detail) == ("failed", "pod p failed: CrashLoopBackOff")

import json


def examined(cluster, url, *flags):
    """The findings of `inferq doctor --engine`, by their checks."""
    ran = cluster.run("doctor", "--json", "--engine", url, *flags, timeout=900)
    print(ran.stdout, ran.stderr)
    findings = {each["check"]: each for each in json.loads(ran.stdout)}
    assert ran.returncode == any(each["status"] == "fail" for each in findings.values())
    return findings

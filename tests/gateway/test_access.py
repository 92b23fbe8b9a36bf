import pytest

from tasks.errors import EXIT_SETUP
from tests.support import free_port


@pytest.fixture(scope="module")
def open_web(shared_cluster):
    return shared_cluster.web(allow_host=["gpu-box.test"])


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.test"},
        {"Host": "localhost.other.test"},
        {"Origin": "http://other.test"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ],
)
def test_without_a_key_foreign_names_are_refused(open_web, headers):
    response = open_web.get("/v1/models", headers=headers)
    assert response.status_code == 403
    assert "--allow-host" in response.json()["error"]["message"]


def test_own_and_allowed_names_pass(open_web):
    for headers in ({"Origin": open_web.url}, {"Host": "localhost:1"}, {"Host": "GPU-box.test:80"}):
        assert open_web.get("/v1/models", headers=headers).ok


def test_without_a_key_only_loopback_is_bound(cluster):
    done = cluster.run("web", "--host", "0.0.0.0", port=free_port())
    assert (done.returncode, len(done.stderr.splitlines())) == (EXIT_SETUP, 1)
    assert "INFERQ_ADMIN_KEY" in done.stderr


def test_with_an_admin_key_only_health_and_ready_are_open(cluster):
    web = cluster.web(admin_key="admin-secret")
    assert (web.get("/health", key=None).status_code, web.get("/ready", key=None).status_code) == (200, 503)
    for path in ("/v1/models", "/v1/jobs", "/workers", "/metrics", "/openapi.json", "/nothing"):
        assert {web.get(path, key=key).status_code for key in (None, "wrong", "wröng")} == {401}, path
    assert web.get("/v1/models", headers={"Host": "anything.test"}).ok
    assert web.get("/v1/models", key=None, headers={"x-api-key": "admin-secret"}).ok

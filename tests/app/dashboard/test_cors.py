"""Calls from the pages of other origins, in Chromium and as bare requests."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from app.gateway.settings import GatewaySettings
from tasks.engine import CHAT
from tasks.runtime.errors import SetupError
from tests.cluster import chat_body

APP = "https://app.test"
FETCH = """async ([url, options]) => {
  try {
    const response = await fetch(url, options);
    const headers = Object.fromEntries(response.headers);
    return { status: response.status, headers, text: await response.text() };
  } catch {
    return "blocked";
  }
}"""
SDK_HEADERS = {"Content-Type": "application/json", "x-stainless-retry-count": "0", "anthropic-version": "1"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Another origin on the gateway's host, so a browser would send it the gateway's cookie."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def stack(shared_cluster, site):
    web = shared_cluster.web(wait=False, admin_key="admin", cors_origin=[APP, site])
    sim = shared_cluster.sim()
    shared_cluster.worker(sim)
    return web.wait(), sim


def fetch(page, url, body=None, key=None, **options):
    options["headers"] = SDK_HEADERS | {"Authorization": f"Bearer {key}"} if key else {}
    if body:
        options |= {"method": "POST", "body": page.evaluate("JSON.stringify", body)}
    return page.evaluate(FETCH, [url, options])


def test_a_named_origin_reads_answers_streams_and_errors(new_page, web, site):
    page = new_page(web)
    page.goto(site)
    whole = fetch(page, web.url + CHAT, chat_body(), "admin")
    assert whole["status"] == 200
    job = f"{web.url}/v1/jobs/{whole['headers']['x-request-id']}"
    assert fetch(page, job, key="admin")["status"] == 200
    assert fetch(page, web.url + CHAT, chat_body(stream=True), "admin")["text"].endswith("data: [DONE]\n\n")
    refused = fetch(page, web.url + CHAT, chat_body(), "wrong")
    assert (refused["status"], refused["headers"]["www-authenticate"]) == (401, "Bearer")
    assert fetch(page, f"{web.url}/v1/files/none", key="admin", method="DELETE")["status"] == 404


def test_other_origins_other_routes_and_the_cookie_stay_shut(new_page, web, site, sim):
    page = new_page(web)
    page.goto("/signin")
    page.locator("[name=key]").fill("admin")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert fetch(page, f"{web.url}/v1/jobs")["status"] == 200
    page.goto(site)
    for path in ("/", "/batches", "/admin", "/admin/api/keys", "/workers", "/metrics"):
        assert fetch(page, web.url + path, key="admin") == "blocked", path
    assert fetch(page, f"{web.url}/v1/jobs", credentials="include") == "blocked"
    assert fetch(page, web.url + CHAT, chat_body(), credentials="include") == "blocked"
    page.goto(site.replace("127.0.0.1", "localhost"))
    assert fetch(page, web.url + CHAT, chat_body(), "admin") == "blocked"
    assert sim.stats()["seen"] == 0


def preflight(web, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    return web.request("OPTIONS", CHAT, key=None, headers=headers)


@pytest.mark.parametrize("origin", ["http://app.test", f"{APP}:8443", f"{APP}.other.test", "null"])
def test_an_origin_must_match_whole(web, origin):
    response = preflight(web, origin)
    assert "--cors-origin" in response.json()["error"]["message"]
    assert (response.headers["Vary"], response.headers.get("Access-Control-Allow-Origin")) == ("Origin", None)


def test_it_is_closed_by_default_and_open_to_all_with_a_star(cluster):
    closed, starred = cluster.web(admin_key="admin"), cluster.web(admin_key="admin", cors_origin=["*"])
    assert "Access-Control-Allow-Origin" not in preflight(closed, APP).headers
    assert preflight(starred, APP).headers["Access-Control-Allow-Origin"] == APP


def test_on_a_gateway_without_keys_the_page_is_a_guest(cluster):
    web = cluster.web(cors_origin=["HTTPS://App.test:443/"])

    def status(path, method="GET", **headers):
        return web.request(method, path, key=None, headers={"Origin": APP} | headers).status_code

    assert (preflight(web, APP).status_code, status("/v1/models")) == (204, 200)
    assert {status(path) for path in ("/v1/jobs", "/v1/webhooks/secret", "/admin/api/keys", "/")} == {403}
    assert {status(path, "POST") for path in ("/admin/api/keys", "/workers", "/")} == {403}
    assert status("/v1/models", Host="app.test") == status("/v1/models", Origin="https://other.test") == 403


@pytest.mark.parametrize("origin", ["*", "null", "app.test", f"{APP}/page", "https://*.app.test"])
def test_what_is_no_origin_or_would_open_a_gateway_without_keys_stops_the_start(origin):
    with pytest.raises(SetupError, match="--cors-origin"):
        GatewaySettings(cors_origin=(origin,))

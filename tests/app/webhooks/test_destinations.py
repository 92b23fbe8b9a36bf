"""The address check as a function, and sending to our own receiver on loopback. Nothing else is dialled."""

import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from app.webhooks.delivery import backoff
from app.webhooks.destinations import check_url, is_allowed
from app.webhooks.sending import ForbiddenDestination, Undelivered, post
from app.webhooks.settings import DestinationSettings, WebhookSettings
from tasks.runtime.errors import Refusal, SetupError


def networks(*names):
    return DestinationSettings(names).networks()


LOOPBACK = networks("127.0.0.1")


def test_only_public_addresses_are_allowed():
    refused = (
        "127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 192.0.0.9 "
        "224.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 "
        "::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    )
    assert [each for each in refused.split() if is_allowed(each, [])] == []
    assert all(is_allowed(each, []) for each in ("11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1"))


def test_the_operator_allows_just_the_networks_named():
    allowed = networks("10.1.0.0/16", "fd00::/8")
    addresses = ("10.1.2.3", "::ffff:10.1.2.3", "fd00::1", "10.2.0.1", "127.0.0.1")
    assert [is_allowed(each, allowed) for each in addresses] == [True, True, True, False, False]
    with pytest.raises(SetupError, match="not names"):
        networks("intranet")


@pytest.mark.parametrize(
    "url",
    [
        *("", "hook", "file:///tmp/x", "http://", "http://a.invalid:99999/", "http://a.invalid/\r\nX: y"),
        *("http://u:p@a.invalid/", "http://a.invalid/" + "x" * 3000, "http://[::1", "http://[::1]/"),
        *("http://127.0.0.1/", "http://LOCALHOST./", "http://app.localhost/"),
    ],
    ids=lambda url: url[:30],
)
def test_a_url_that_can_be_seen_to_be_bad_is_refused_at_once(url):
    with pytest.raises(Refusal):
        check_url(url, [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1"])
def test_the_check_is_of_the_address_that_would_be_dialled(receiver, host):
    with pytest.raises(ForbiddenDestination):
        post(receiver.url.replace("127.0.0.1", host), b"{}", {}, [], 30)
    assert post(receiver.url.replace("127.0.0.1", host), b"{}", {}, LOOPBACK, 30) == 200
    assert receiver.connections == 1


def test_a_name_is_looked_up_once_so_it_cannot_change_after_the_check(receiver, monkeypatch):
    answers = [socket.getaddrinfo(*receiver.server_address, type=socket.SOCK_STREAM)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: answers.pop() if answers else [])
    assert post("http://hook.invalid/", b"{}", {}, LOOPBACK, 30) == 200
    assert receiver.seen[0][0]["Host"] == "hook.invalid"


def test_a_look_up_that_hangs_is_given_up(monkeypatch):
    given_up = threading.Event()

    def resolver(*args, **options):
        given_up.wait(60)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    with pytest.raises(Undelivered, match=r"did not resolve within 0\.05 s"):
        post("http://hook.invalid/", b"{}", {}, [], 0.05)
    given_up.set()
    with pytest.raises(Undelivered, match="does not resolve"):
        post("http://hook.invalid/", b"{}", {}, [], 30)


def test_no_redirect_is_followed(receiver):
    receiver.script = [307]
    assert (post(receiver.url, b"{}", {}, LOOPBACK, 30), receiver.connections) == (307, 1)


def test_a_receiver_that_drips_is_cut_off(receiver):
    receiver.script = ["drip"]
    with pytest.raises(Undelivered, match=r"within 0\.3 s"):
        post(receiver.url, b"{}", {}, LOOPBACK, 0.3)


def test_tls_is_verified(receiver, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run([shutil.which("openssl"), *options.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = receiver.get_request
    receiver.get_request = lambda: (context.wrap_socket((pair := accept())[0], server_side=True), pair[1])
    url = f"https://localhost:{receiver.server_port}/"
    with pytest.raises(Undelivered, match="TLS"):
        post(url, b"{}", {}, LOOPBACK, 30)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert post(url, b"{}", {}, LOOPBACK, 30) == 200


def test_waits_triple_up_to_six_hours():
    waits = [backoff(WebhookSettings(), tries) for tries in (1, 2, 3, 30)]
    assert waits == pytest.approx([5, 15, 45, 21600], rel=0.11)

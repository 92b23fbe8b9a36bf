"""How many writes an answer takes, to Redis and to its client."""

import socket
import time

from app.web.client_sockets import Corked
from tests.cluster import chat_body
from workers.attempts.reporter import gather_time


def test_tokens_share_a_write_for_the_flush_interval(cluster):
    web = cluster.web(wait=False)
    cluster.worker(cluster.sim(token_delay=0.02), flush_interval=1)
    web.wait()
    began = time.monotonic()
    writes = list(web.chat(max_tokens=20, stream=True).iter_content(chunk_size=None))
    # The first token and the end never wait. A slow machine is allowed more writes, so this is not a race.
    assert len(writes) <= 3 + (time.monotonic() - began)
    assert b"".join(writes).count(b"data: ") > 20


def test_many_streams_are_gathered_for_longer_up_to_a_bound():
    few, dozens, hundreds = (gather_time(0.01, streams) for streams in (4, 32, 256))
    assert 0.01 == few < dozens < hundreds == 0.04
    assert gather_time(0.2, 256) == 0.2


def test_headers_go_out_with_the_first_bytes():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # which keeps writes apart
    with ours, theirs:
        corked = Corked(ours)
        for part in (b"HTTP/1.1 200 OK\r\n\r\n", b"first", b"second"):
            corked.sendall(part)
        assert [theirs.recv(100) for _ in range(2)] == [b"HTTP/1.1 200 OK\r\n\r\nfirst", b"second"]


def test_headers_without_a_body_are_not_held_back(web):
    assert web.request("HEAD", "/health").ok
    with web.send_raw(chat_body(), "Expect: 100-continue", hold_body=True) as client:
        assert client.recv(1 << 16).startswith(b"HTTP/1.1 100 ")

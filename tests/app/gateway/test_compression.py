import gzip
import io
import json
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.gateway.compression import Decompressed, zstd
from tasks.engine import CHAT
from tasks.runtime.errors import Refusal
from tests.cluster import chat_body
from tests.sim import answer


def bare_deflate(data):
    return zlib.compress(data, wbits=-15)


PACKERS = [
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", bare_deflate),
    ("zstd", zstd.compress),
]
each_encoding = pytest.mark.parametrize(("encoding", "pack"), PACKERS, ids=["gzip", "zlib", "bare", "zstd"])
BODY = json.dumps(chat_body(max_tokens=3)).encode()


def post(web, encoding, data, path=CHAT, **headers):
    return web.post(path, data=data, headers={"Content-Encoding": encoding} | headers)


def code(response):
    return response.status_code, response.json()["error"]["code"]


@each_encoding
@given(st.lists(st.tuples(st.integers(0, 40_000), st.integers(1, 9)), max_size=3), st.integers(1000, 200_000))
def test_any_frames_are_read_in_pieces_of_any_size(encoding, pack, shapes, size):
    frames = [random.Random(length).randbytes(length) * times for length, times in shapes]
    source = Decompressed(io.BytesIO(b"".join(map(pack, frames))).read, encoding)
    whole = b"".join(frames)
    for at in range(0, len(whole) + 1, size):
        assert source.read(size) == whole[at : at + size]


@each_encoding
def test_a_request_is_answered_with_a_length_or_in_chunks(web, encoding, pack):
    for data in (pack(BODY), iter([pack(BODY)[:9], pack(BODY)[9:]])):
        reply = post(web, encoding, data).json()
        assert reply["choices"][0]["message"]["content"] == answer("Hello", 3)


def test_jobs_and_uploads_may_be_compressed(web):
    job = json.dumps({"endpoint": CHAT, "body": chat_body()}).encode()
    assert (
        web.result(post(web, "X-Gzip", gzip.compress(job), "/v1/jobs").json()["id"])["status"] == "completed"
    )
    content = b"{}\n" * 700_000
    part = b'--x\r\nContent-Disposition: form-data; name="%b\r\n\r\n%b\r\n'
    form = part % (b'purpose"', b"batch") + part % (b'file"; filename="a"', content) + b"--x--\r\n"
    kind = {"Content-Type": "multipart/form-data; boundary=x"}
    file = post(web, "zstd", zstd.compress(form), "/v1/files", **kind).json()
    assert web.get(f"/v1/files/{file['id']}/content").content == content


@each_encoding
def test_the_limit_counts_what_a_body_expands_to(web, encoding, pack):
    assert post(web, encoding, pack(BODY.ljust(1 << 20))).ok
    assert code(post(web, encoding, pack(BODY.ljust((1 << 20) + 1)))) == (413, "body_too_large")


@each_encoding
def test_no_more_is_expanded_than_is_read(encoding, pack):
    wire = io.BytesIO(pack(bytes(1 << 20)) * 2000)
    assert Decompressed(wire.read, encoding).read(1 << 20) == bytes(1 << 20)
    assert wire.tell() <= 16 << 10


@each_encoding
def test_a_damaged_body_is_refused(web, encoding, pack):
    for data in (BODY, pack(BODY)[:-3], pack(BODY) + b"rubbish"):
        assert code(post(web, encoding, data)) == (400, "invalid_encoding")


@pytest.mark.parametrize(
    ("encoding", "filler"),
    [("deflate", b"\0\0\0\xff\xff"), ("gzip", gzip.compress(b"")), ("zstd", zstd.compress(b""))],
    ids=["blocks", "members", "frames"],
)
def test_an_endless_body_that_holds_nothing_is_refused(encoding, filler):
    with pytest.raises(Refusal, match=r"far longer|frames or more"):
        Decompressed(lambda size: filler * (size // len(filler)), encoding).read(1)


def test_a_window_that_would_take_much_memory_is_refused(web):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    assert code(post(web, "zstd", packer.compress(BODY) + packer.flush())) == (400, "invalid_encoding")


def test_another_encoding_is_told_which_are_read(web):
    assert post(web, "identity", BODY).ok
    for encoding in ("br", "gzip, gzip"):
        response = post(web, encoding, BODY)
        assert code(response) == (415, "unsupported_encoding")
        assert response.headers["Accept-Encoding"] == "gzip, deflate, zstd"

"""Small helpers that all tests share."""

import socket
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, timeout=60, message=None):
    """Wait for `condition()` to be true, and return its value. The timeout only ends a broken test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, message or f"gave up waiting for {condition}"
        time.sleep(0.02)
    return value

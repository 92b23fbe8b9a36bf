"""A program that reads `[SCHEMA, VALUE]`, and exits with 0 if the value is valid."""

import json
import resource
import sys
from typing import NoReturn

import jsonschema_rs

_MOST_SECONDS, _MOST_BYTES = 10, 2 << 30


def _refuse(uri: str) -> NoReturn:
    """The library would otherwise fetch any URL or file that a schema names."""
    raise ValueError(f"The schema refers to {uri}.")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    schema, value = json.load(sys.stdin.buffer)
    sys.exit(not jsonschema_rs.is_valid(schema, value, retriever=_refuse))

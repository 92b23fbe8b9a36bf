"""The labels that choose among a few behaviours of a node."""

from collections.abc import Mapping

from tasks.runtime.errors import SetupError

CHOICES = {
    "continuation": ("flags", "prefill", "prefix", "none"),
    "stream": ("always", "without-tools", "asked"),
    "dialects": ("chat", "native"),
    "cache": ("private", "shared", "off"),
}


def check_labels(labels: Mapping[str, str]) -> None:
    for name, choices in CHOICES.items():
        if name in labels and labels[name] not in choices:
            raise SetupError(f"The label {name} is {labels[name]!r}; choose from {', '.join(choices)}.")
    limit = labels.get("default_max_tokens", "1")
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10 and int(limit)):
        raise SetupError(f"The label default_max_tokens is {limit!r}; give a whole number above 0.")

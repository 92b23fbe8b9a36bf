"""A model's tokenizer and chat template, without transformers, whose import would stall the worker."""

import io
import json
import re
import zipfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import gevent
import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tasks.engine import Json, Rejected, Unreachable
from tasks.runtime.errors import SetupError

MAX_FILE = 128 << 20
LONG_TEXT = 20_000  # characters; longer texts are encoded in a thread, so that streams keep flowing

Files = Callable[[str], bytes | None]


def zipped_files(archive: bytes) -> Files:
    bundle = zipfile.ZipFile(io.BytesIO(archive))

    def read(name: str) -> bytes | None:
        if name not in bundle.namelist():
            return None
        with bundle.open(name) as file:
            return file.read(MAX_FILE)

    return read


def named_files(source: str) -> Files:
    """The files in a folder, or in a Hugging Face repository."""
    path = Path(source).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None

    from huggingface_hub import errors, hf_hub_download

    def download(name: str) -> bytes | None:
        try:
            return Path(hf_hub_download(source, name)).read_bytes()
        except errors.LocalEntryNotFoundError:
            if name == "tokenizer.json":
                raise Unreachable(f"Cannot download the tokenizer {source}.") from None
            return None
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError):
            return None

    return download


class ChatTokenizer:
    def __init__(self, files: Files, source: str, template_path: str | None) -> None:
        try:
            self._tokenizer = Tokenizer.from_buffer(files("tokenizer.json") or b"")
            config = json.loads(files("tokenizer_config.json") or b"{}")
        except Exception:  # the library raises nothing narrower
            raise SetupError(
                f"{source} holds no usable tokenizer.json; name one with --tokenizer-path."
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = (files("chat_template.jinja") or b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        try:
            text = Path(template_path).read_text(encoding="utf-8") if template_path else template
            self._template = _compile(text) if text else None
        except (OSError, UnicodeError, jinja2.TemplateError) as error:
            raise SetupError(f"Cannot read the chat template of {template_path or source}: {error}") from None

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def render(self, messages: list[Json], variables: Json) -> str:
        if self._template is None:
            raise Rejected(400, "This model has no chat template; use /v1/completions.")
        try:
            return self._template.render(
                self._special | variables | {"messages": messages, "add_generation_prompt": True}
            )
        except Exception as error:  # a template can fail in any way on messages that it did not expect
            raise Rejected(400, f"The model's chat template refused the messages: {error}") from None

    def encode(self, text: str, special: bool) -> list[int]:
        def work() -> list[int]:
            # The batch call releases the GIL.
            return list(self._tokenizer.encode_batch([text], add_special_tokens=special)[0].ids)

        return work() if len(text) < LONG_TEXT else list(gevent.get_hub().threadpool.apply(work))

    def decoder(self, context: list[int], skip_special: bool) -> Callable[[int], str]:
        """Gives each token's text, which is empty in mid-character. `context` settles the leading space."""
        stream = DecodeStream(ids=context[-8:], skip_special_tokens=skip_special)
        return lambda token: stream.step(self._tokenizer, token) or ""


def _compile(template: str) -> jinja2.Template:
    """In the environment that transformers gives chat templates."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {
        "raise_exception": refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    # These tags only mark text for training.
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template))

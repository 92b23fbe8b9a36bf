"""Continues a chat on SGLang, which appends a last message's `content` to the prompt of a new answer.

So that content must be all that the model wrote, with the tags around its reasoning. The proof is that
the engine's prompt for it equals the first prompt plus that text.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tasks.engine import Call, Continuation, Json, Rejected, Resume
from workers.engines import continuation
from workers.engines.facts import without
from workers.engines.sglang_tags import TAGS, Tags

# /tokenize refuses a stream, and heeds some fields that a chat ignores.
_NOT_FOR_TOKENIZE = ("stream", "stream_options", "add_generation_prompt", "add_special_tokens", "prompt")


@dataclass(frozen=True)
class Continuer:
    post: Callable[[str, Json], Json]
    parser: str | None = None  # of reasoning
    strict_thinking: bool = False

    def prompt(self, body: Json) -> str | None:
        """None if the engine refuses the chat, or shows no prompts."""
        chat = without(body, *_NOT_FOR_TOKENIZE)
        with suppress(Rejected):
            if ids := self.post("/tokenize", chat).get("tokens"):
                return self.post("/detokenize", {"tokens": ids, "skip_special_tokens": False}).get("text")
        return None

    def continue_chat(self, call: Call, prompt: str) -> Continuation | None:
        """`prompt` is that of `call.body`."""
        assert call.resume
        written = self._written(call.body, call.resume, prompt)
        if written is None:
            return None
        body = continuation.open_message(replace(call, resume=Resume(written, call.resume.tokens, None)))
        return Continuation("text", body) if body and self.prompt(body) == prompt + written else None

    def _written(self, body: Json, resume: Resume, prompt: str) -> str | None:
        """The answer so far, as it was before the parser took it apart."""
        if not self.parser or body.get("separate_reasoning") is False:
            return None if resume.reasoning else resume.text
        tags = TAGS.get(self.parser.lower())
        # Strict thinking would not let the answer end before it had closed its reasoning once more.
        if not tags or (self.strict_thinking and resume.text):
            return None
        opened, closed = (prompt.rstrip().endswith(tag.rstrip()) for tag in tags)
        if not (opened or closed or self._parses(tags)):
            return None
        last = body["messages"][-1]
        if closed or (last.get("role") == "assistant" and last.get("content")):
            # Nothing tells whether the model wrote a tag after the template's or the client's own words.
            return None if resume.reasoning else resume.text
        thought = ("" if opened else tags.open) + resume.reasoning
        tagged = thought + tags.close + resume.text if resume.text else thought
        if resume.reasoning:
            return tagged
        # Tags with nothing between them show only in the count of tokens.
        spare = resume.tokens - len(self._ids(tagged))
        return tagged if spare == 0 or (opened and spare > 0) else resume.text

    def _parses(self, tags: Tags) -> bool:
        sample = {"text": f"{tags.open}A{tags.close}B", "reasoning_parser": self.parser}
        with suppress(Rejected):
            parts = self.post("/separate_reasoning", sample)
            return (parts.get("reasoning_text"), parts.get("text")) == ("A", "B")
        return False

    def _ids(self, text: str) -> list[int]:
        return self.post("/tokenize", {"prompt": text, "add_special_tokens": False}).get("tokens") or []

"""Between tokens and text."""

import codecs
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf


class Vocabulary:
    """The bytes of each token, from which text and grammars both follow."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Sequence[int]) -> None:
        self.size = size  # of the model's output, which may be padded beyond the tokenizer's
        self._tokenizer = tokenizer.backend_tokenizer
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._guidance = llguidance.hf.from_tokenizer(
            tokenizer, n_vocab=max(size, len(tokenizer)), eos_token=list(end_tokens) or None
        )

    def spelling(self, token: int) -> bytes:
        if self._tokenizer.id_to_token(token) is None:
            return b""
        # llguidance marks special tokens with the byte 0xFF, and so drops the token that is only that byte.
        return bytes(self._guidance.decode_bytes([token])) or b"\xff"

    def content(self, token: int, opens_text: bool) -> bytes:
        """What a token adds to an answer. SentencePiece starts a text with a space that is not part of it."""
        content = b"" if token in self._special else self.spelling(token)
        if (
            opens_text
            and content.startswith(b" ")
            and not self._tokenizer.decode([token, token]).startswith(" ")
        ):
            return content[1:]
        return content

    def tags(self, *names: str) -> dict[int, str]:
        """By token, if each is a token of its own, which a grammar can tell from text. Otherwise none."""
        tags = {self._tokenizer.token_to_id(name): name for name in names}
        return tags if None not in tags and all(map(self._guidance.is_special_token, tags)) else {}

    def matcher(self, lark: str) -> Any:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return llguidance.LLMatcher(self._guidance, grammar, log_level=0, limits=limits)


class TextStream:
    """An answer's text, holding back half a character and whatever may still become a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], continues_text: bool) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._opening = not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.length = 0  # of all that was decoded, held back or not
        self.stopped = False

    def decode(self, token: int | None, last: bool) -> str:
        content = b""
        if token is not None:
            content = self._vocabulary.content(token, self._opening)
            self._opening = self._opening and not self._vocabulary.content(token, False)
        new = self._decoder.decode(content, last)
        self.length += len(new)
        return new

    def until_stop(self, new: str, last: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if last else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)

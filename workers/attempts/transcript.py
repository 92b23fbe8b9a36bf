"""Turns one attempt's engine output into log entries, so that all attempts read as one ordinary answer.

Some output is held back, because what a client has not seen can be generated again: whatever comes before the
first token, the finish (it goes out with the usage and the job's end), and on request tool calls.
"""

import re
from typing import Any

from tasks.engine import CHAT, COMPLETIONS, LAST_EVENTS, Fault, Json, Output, Resume
from tasks.queue.answers import ENVELOPE, as_chunks
from tasks.queue.eventlog import CHUNK, NAMED, START, USAGE, WHOLE, checksum, write_entry
from tasks.queue.prompt_profile import profile
from tasks.queue.records import Job, Usage
from tasks.queue.token_usage import is_count, read_usage, reasoning_tokens, updated_usage
from workers.attempts.progress import Seam, beyond_text, can_be_continued, choice_count, mend_usage, text_of
from workers.engines.chunks import usage_of

_PREAMBLE = frozenset(("message_start", "response.created", "response.queued", "response.in_progress"))
_KEEP_ALIVES = frozenset(("ping", "keepalive"))
_TOOL_PARTS = frozenset(("tool_use", "function_call", "custom_tool_call"))
_EVENT_NAME = re.compile(r"[\w.:-]{0,100}", re.ASCII)


class TooLong(Exception):
    pass


class Transcript:
    def __init__(
        self, job: Job, body: Json, lines: list[bytes], *, hold_tools: bool, most_bytes: int
    ) -> None:
        self.lines = lines
        self.not_resumable = not can_be_continued(job.endpoint, body)
        self.started = False  # this attempt has had a token
        self.stopped = False  # a stop string crossed the seam, so the rest is not wanted
        self.idled = False  # the last output only kept the connection alive
        self.prompt_tokens: int | None = None
        self._job, self._body = job, body
        self._hold_tools, self._most_bytes = hold_tools, most_bytes
        self._expected, self._has_stops = choice_count(body), bool(body.get("stop"))
        options = body.get("stream_options")
        self._running_usage = isinstance(options, dict) and bool(options.get("continuous_usage_stats"))
        self._resumed = bool(lines)
        self._size = sum(map(len, lines))
        self._held: list[bytes] = []
        self._in_tool_call = self._closed = False
        self._finished: dict[Any, bool] = {}
        self._usage: Json = {}
        self._usage_chunk: Json = {"choices": []}
        self._tokens = 0  # of all attempts
        self._as_prompt = 0  # tokens of earlier attempts that the engine takes for prompt
        self._estimated = self._showed_reasoning = False
        self._seam: Seam | None = None

    def carry_on(self, resume: Resume) -> None:
        """From text, the engine takes the answer so far for prompt, so stop strings and usage are mended."""
        self._tokens = resume.tokens
        if resume.token_ids is None:
            self._as_prompt, self._seam = resume.tokens, Seam(self._body.get("stop"), resume.text)

    def finished(self, *, clean_end: bool) -> bool:
        """After a clean end, an engine that ignores `n` is taken at its word."""
        if self._closed:
            return True
        enough = len(self._finished) >= (1 if clean_end else self._expected)
        return enough and all(self._finished.values())

    @property
    def hid_reasoning(self) -> bool:
        """Whether the engine counted reasoning tokens in a stream that had none."""
        return bool(self._finished) and not self._showed_reasoning and reasoning_tokens(self._usage) > 0

    def take(self, output: Output) -> None:
        if is_count(output.prompt_tokens) and output.prompt_tokens > self._as_prompt:
            self.prompt_tokens = output.prompt_tokens - self._as_prompt
        chunked = self._job.endpoint in (CHAT, COMPLETIONS)
        if not output.whole:
            self._chunk(output) if chunked else self._event(output)
        elif chunked and not (isinstance(output.data.get("choices"), list) and output.data["choices"]):
            raise Fault("the engine's answer has no choices")
        elif chunked and (self._job.stream or self._resumed):
            for chunk in as_chunks(self._job.endpoint, output.data):
                self._chunk(Output(chunk))
            self._closed = True
        else:
            if "model" in output.data:
                output.data["model"] = self._job.model
            self._usage = output.data.get("usage") or {}
            self._hold(WHOLE, b"", output.data)
            self.started = self._closed = True

    def end_with(self, reason: str) -> None:
        """Finish where the engine cannot know that the answer has ended: at the seam."""
        part: Json = {"delta": {}} if self._job.endpoint == CHAT else {"text": ""}
        self._held.clear()
        self._hold(CHUNK, b"0", {"choices": [{"index": 0, **part, "finish_reason": reason}]})
        self._usage = usage_of(self.prompt_tokens or self._job.prompt_tokens, self._tokens)
        self._closed = self.stopped = self._estimated = True

    def close(self) -> Usage:
        """Write all that was held. The caller reports it together with the job's end."""
        if self._usage and self._held and self._held[-1].startswith(CHUNK):
            self._hold(USAGE, b"", self._usage_chunk | {"usage": self._usage})
        self._release()
        return self._counted()

    def _chunk(self, output: Output) -> None:
        data = output.data
        for name in ENVELOPE:
            data.pop(name, None)
        choices = data.get("choices") or ()
        if usage := data.get("usage"):
            if self._as_prompt:
                mend_usage(usage, self._as_prompt)
            self._usage = usage
            if not choices:
                self._usage_chunk = data | {"choices": []}
                return
        if "usage" in data and not self._running_usage:
            if self._job.include_usage:
                data["usage"] = None
            else:
                del data["usage"]

        content = ends = False
        for choice in choices:
            content |= self._choice(choice)
            ends |= bool(choice.get("finish_reason"))
        ids = output.token_ids
        count = len(ids) if ids else int(content) if output.tokens is None else output.tokens
        self._tokens += count
        self.started |= content or ends or count > 0
        if self._resumed and not self.started:
            return
        note = b"=" + b",".join(b"%d" % each for each in ids) if ids else b"%d" % count
        self._hold(CHUNK, note, data)

        seam = self._seam
        if seam and seam.undecided:
            seam.feed("".join(map(text_of, choices)))
        # The engine keeps back text that may begin a stop string. A takeover makes those tokens again.
        undecided = (self._has_stops and not content) or (seam and seam.undecided)
        if seam and seam.stopped:
            self.end_with("stop")
        elif self.started and not (self._in_tool_call or undecided or all(self._finished.values())):
            self._release()

    def _choice(self, choice: Json) -> bool:
        """Note one choice of a chunk, and say whether it has any content."""
        index, delta = choice.get("index") or 0, choice.get("delta")
        if delta and (self._resumed or index in self._finished):
            delta.pop("role", None)
        self._finished[index] = self._finished.get(index, False) or bool(choice.get("finish_reason"))
        if not (delta and beyond_text(choice)):
            return bool(text_of(choice))
        if self._hold_tools and delta.get("tool_calls"):
            self._in_tool_call = True
        self.not_resumable |= not self._in_tool_call
        self._showed_reasoning |= not delta.get("tool_calls")
        return True

    def _event(self, output: Output) -> None:
        data = output.data
        name = output.event or str(data.get("type") or "")
        if not _EVENT_NAME.fullmatch(name):
            raise Fault("the engine sent an event with an unusable name")
        if name == "response.failed":
            raise Fault("the engine reported that the response failed")
        whole = data.get("response") or data.get("message") or data
        if isinstance(whole, dict):
            self._usage = updated_usage(self._usage, whole.get("usage"))
            if "model" in whole:
                whole["model"] = self._job.model
        part = data.get("content_block") or data.get("item")
        self._in_tool_call |= self._hold_tools and isinstance(part, dict) and part.get("type") in _TOOL_PARTS
        self._tokens += name.endswith("delta")
        self.idled = name in _KEEP_ALIVES
        self.started |= name not in _PREAMBLE and not self.idled and not name.endswith(("_start", ".added"))
        self._closed |= name in LAST_EVENTS
        self._hold(NAMED, name.encode(), data)
        if self.started and not (self._in_tool_call or self._closed):
            self._release()

    def _hold(self, kind: bytes, note: bytes, data: Json) -> None:
        before = self._held or self.lines
        line = write_entry(checksum(before[-1]) if before else START, kind, note, data)
        self._size += len(line)
        if self._size > self._most_bytes:
            raise TooLong(f"The answer outgrew {self._most_bytes} bytes.")
        self._held.append(line)

    def _release(self) -> None:
        self.lines += self._held
        self._held.clear()

    def _counted(self) -> Usage:
        usage = self._usage
        if not usage:
            # A job knows only the longest of several prompts.
            job = self._job
            prompt = self.prompt_tokens or max(
                job.prompt_tokens, profile(job.endpoint, self._body).all_tokens
            )
            return Usage(prompt_tokens=prompt, completion_tokens=self._tokens, estimated=True)
        counted = read_usage(usage)
        counted.estimated = self._estimated
        return counted

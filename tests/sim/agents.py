"""OpenAI's Responses API and Anthropic's Messages API."""

import itertools

from tests.sim.formats import Format, plain


class Responses(Format):
    prefix, named_events, limit_fields = "resp", True, ("max_output_tokens",)

    def read(self):
        self.sequence = itertools.count()
        items = self.body.get("input")
        items = [{"content": items}] if isinstance(items, str) else items
        whole, subject = self.conversation(items, lambda item: item.get("type") == "function_call_output")
        return f"{plain(self.body.get('instructions'))} {whole}", subject

    def event(self, kind, **fields):
        return {"type": f"response.{kind}", "sequence_number": next(self.sequence), **fields}

    def place(self):
        return {"item_id": f"item_{self.id}", "output_index": 0} | ({} if self.tool else {"content_index": 0})

    def part(self):
        return {"type": "output_text", "text": self.text(), "annotations": []}

    def item(self, done):
        item = {"id": f"item_{self.id}", "status": "completed" if done else "in_progress"}
        if not self.tool:
            return item | {"type": "message", "role": "assistant", "content": [self.part()] if done else []}
        item |= {"type": "function_call", "call_id": f"call_{self.id}", "name": self.tool}
        return item | {"arguments": self.arguments() if done else ""}

    def response(self, status, output, usage=None):
        data = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        data |= {"status": status, "output": output, "usage": usage, "error": None, "tool_choice": "auto"}
        return data | {"tools": self.body.get("tools") or [], "parallel_tool_calls": True} | self.extra

    def opening(self):
        return [
            self.event("created", response=self.response("in_progress", [])),
            self.event("output_item.added", output_index=0, item=self.item(False)),
            *(
                self.token(0, '{"text": "')
                if self.tool
                else [self.event("content_part.added", part=self.part(), **self.place())]
            ),
        ]

    def token(self, index, piece):
        if self.tool:
            return [self.event("function_call_arguments.delta", delta=piece, **self.place())]
        return [self.event("output_text.delta", delta=piece, logprobs=[], **self.place())]

    def closing(self):
        if self.tool:
            events = self.token(0, '"}')
            events.append(
                self.event("function_call_arguments.done", arguments=self.arguments(), **self.place())
            )
        else:
            events = [self.event("output_text.done", text=self.text(), logprobs=[], **self.place())]
            events.append(self.event("content_part.done", part=self.part(), **self.place()))
        events.append(self.event("output_item.done", output_index=0, item=self.item(True)))
        whole = self.whole()
        return [*events, self.event(whole["status"], response=whole)]

    def whole(self):
        used = self.usage()
        usage = {
            "input_tokens": used["prompt_tokens"],
            "input_tokens_details": used["prompt_tokens_details"],
            "output_tokens": used["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": used["total_tokens"],
        }
        if self.job.finish[0] == "length":
            details = {"incomplete_details": {"reason": "max_output_tokens"}}
            return self.response("incomplete", [self.item(True)], usage) | details
        return self.response("completed", [self.item(True)], usage)


class Messages(Format):
    prefix, named_events, stop_field = "msg", True, "stop_sequences"

    def read(self):
        def answered(message):
            parts = message.get("content")
            return isinstance(parts, list) and any(part.get("type") == "tool_result" for part in parts)

        whole, subject = self.conversation(self.body.get("messages"), answered)
        # This API requires max_tokens, so a generous limit must still let the answer end by itself.
        self.body = self.body | {"sim": {"length": self.engine.options.length} | (self.body.get("sim") or {})}
        return f"{plain(self.body.get('system'))} {whole}", subject

    def block(self):
        if not self.tool:
            return {"type": "text", "text": self.text()}
        given = {"text": self.text()} if self.job.finish else {}
        return {"type": "tool_use", "id": f"toolu_{self.id}", "name": self.tool, "input": given}

    def message(self, content, reason):
        usage = {"input_tokens": len(self.job.context), "output_tokens": self.job.record["tokens"]}
        data = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "usage": usage}
        return data | {"content": content, "stop_reason": reason, "stop_sequence": None} | self.extra

    def opening(self):
        return [
            {"type": "message_start", "message": self.message([], None)},
            {"type": "content_block_start", "index": 0, "content_block": self.block()},
            *(self.token(0, '{"text": "') if self.tool else []),
        ]

    def token(self, index, piece):
        kind, field = ("input_json_delta", "partial_json") if self.tool else ("text_delta", "text")
        return [{"type": "content_block_delta", "index": 0, "delta": {"type": kind, field: piece}}]

    def closing(self):
        whole = self.whole()
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        return [
            *(self.token(0, '"}') if self.tool else []),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.job.record["tokens"]}},
            {"type": "message_stop"},
        ]

    def whole(self):
        reason = "max_tokens" if self.job.finish[0] == "length" else "tool_use" if self.tool else "end_turn"
        return self.message([self.block()], reason)

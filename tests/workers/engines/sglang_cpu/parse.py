"""Runs SGLang's reasoning parsers as its server does on a stream. For SGLang's Python, not the project's.

It reads a JSON list of [parser, continued message, pieces], and prints [reasoning, content] for each.
"""

import json
import sys

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.parser.reasoning_parser import ReasoningParser


def parse(name, begun, pieces):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": begun}]
    request = ChatCompletionRequest(messages=messages, continue_final_message=True)
    parser = ReasoningParser(name, force_reasoning=True, request=request)
    parts = [*map(parser.parse_stream_chunk, pieces), parser.parse_stream_end()]
    return ["".join(filter(None, part)) for part in zip(*parts, strict=True)]


print(json.dumps([parse(*case) for case in json.load(sys.stdin)]))

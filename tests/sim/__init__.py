"""A simulated engine for tests and benchmarks. It is no part of the product.

    python -m tests.sim --port 9000 --slots 4 --token-delay 0.02 --dialect vllm

    with Sim(slots=4, token_delay=0.02) as sim:     # the options are in options.py
        ...                                         # inferq worker --engine {sim.url}; the model is "sim"
        assert text == answer("Hello", 10)          # for the prompt "Hello" and max_tokens=10

`Sim` has start, kill, restart (on the same port), pause, resume, configure and reset.
`engine_cmd(**options)` is a value for --engine-cmd.

Answers
    The answer depends only on the prompt, or on a conversation's last message: see `answer` and `tokens`.
    It has `max_tokens` tokens and ends with "length"; with no limit, it has 16 and ends with "stop".
    Given the beginning of its own answer, it carries on. In chat that takes `continue_final_message`, so
    for a takeover use the dialect vllm, or give the worker `--label continuation=flags`.
    A prompt has one token a word. Unknown fields of the body come back under `echo`.
    With `tools` it calls the first one with {"text": answer}, unless the last message is a tool's result.

Answers with parts (parts.py)
    A chat answer has parts with the option `reasoning`, with a JSON `response_format`, or if its script has
    "reasoning" (a number of tokens), "calls" (how many) or "pieces" (the text's tokens). It then ends by
    itself, and `seed` picks its variant. "preface" puts words before the calls. "unguided" says what the rest
    of JSON does without its grammar: "rambles" on after it, or "strays" from the schema unless "takes_hints".

The gate
    sim.hold(after=3)                               # new requests stop after 3 tokens
    until(lambda: sim.stats()["held"] == 1)
    sim.release()

Faults: sim.fault(kind, after=0, times=1, status=500, message="...", retry_after=1)
    status    refuse with that status (and `body`)  error     an error event with that status
    abort     finish_reason "abort"                 truncate  [DONE] without a finish
    garbage   an event that is not JSON             hangup    close the connection
    reset     reset the connection                  stall     send nothing more
    silence   send nothing, not even headers        exit      end the process
    A worker's check after a fault meets only a fault with times=None, and counts under `checks`, not `seen`.
    Health is set by sim.configure(health_delay=5) or sim.configure(health_status=503).

A request can script itself, with a field in its body:
    "sim": {"fault": "exit", "after": 3}    or    "sim": {"hold": 3}
    These spare a request that continues an answer, unless "always" is true. "on": NAME limits them to
    the engine of that name. Also: "length" (where the answer ends by itself), "token_delay",
    "first_token_delay", "whole" (plain JSON even for a stream), "field" (such as "reasoning_content"),
    "unseen" (a stream's tokens are held back until its end, but for signs of life that were asked for).

What it saw
    sim.stats()     seen, running, waiting, held, most_at_once (waiting included), completed, aborted,
                    tokens, prompt_tokens, cached_tokens, flushes, connections
    sim.requests()  the last 2,000: path, headers, body, at, tokens, cached_tokens, computed_tokens, and
                    state (waiting, running, completed, aborted by the client, or failed)
    Over HTTP: GET /sim/stats, GET /sim/requests, POST /sim/control (see process.py).

Dialects
    openai, and stand-ins for vllm, sglang, llamacpp, ollama and their variants (dialects.py).
"""

from tests.sim.process import Sim, engine_cmd
from tests.sim.text import answer, embedding, tokens

__all__ = ["Sim", "answer", "embedding", "engine_cmd", "tokens"]

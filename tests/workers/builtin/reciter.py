"""A tiny model whose weights make it recite one answer, and chat templates for it."""

import torch
import transformers

from tests.workers.builtin.tiny import END, SIZES, byte_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THOUGHT = ["<think>", "\n", "Two", " caf", "é", " towns.", "\n", "Ask", " both.", "\n", "</think>", "\n\n"]
FIRST_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Oslo"}}\n', "</tool_call>"]
SECOND_CALL = ["<tool_call>", '\n{"name": "clock", ', '"arguments": {"city": "Rome"}}\n', "</tool_call>"]
ANSWER = [*THOUGHT, "One", " moment", ", please.", *FIRST_CALL, "\n", *SECOND_CALL]

REASONING, CONTENT = "Two café towns.\nAsk both.", "One moment, please."
CALLS = [
    {"name": "weather", "arguments": '{"city": "Oslo"}'},
    {"name": "clock", "arguments": '{"city": "Rome"}'},
]
CITY = {
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")
]

OFFER = """{% if tools %}<tools>{{ tools | tojson }} Write <tool_call>{"name": …, "arguments": …}</tool_call>
{% endif %}"""
EARLIER_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
EARLIER_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TEMPLATE = (
    OFFER
    + "{% for m in messages %}<{{ m.role }}>"
    + EARLIER_THOUGHT
    + "{{ m.content }}"
    + EARLIER_CALLS
    + "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<assistant>{{ opening }}"
    + "{% if enable_thinking is false %}{{ '<think></think>\n\n' }}{% endif %}{% endif %}"
)


def tagged_tokenizer(pieces=(), template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([piece for piece in dict.fromkeys([*TAGS, *pieces]) if len(piece) > 1])
    tokenizer.chat_template = template
    return tokenizer


def save_reciter(folder, pieces=ANSWER, template=TEMPLATE):
    """Its attention averages the last two tokens, and its head scores highest what follows those two."""
    tokenizer = tagged_tokenizer(pieces, template)
    size = len(tokenizer) + len(tokenizer) % 2
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "head_dim"], size)
    sizes |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES | sizes, sliding_window=2))
    model.requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.fill_("norm" in name)
    attention = model.model.layers[0].self_attn
    for layer in (model.model.embed_tokens, attention.v_proj, attention.o_proj):
        layer.weight.copy_(torch.eye(size))
    script = [*tokenizer.encode("t>"), *(token for piece in pieces for token in tokenizer.encode(piece)), END]
    # Where a grammar takes it off its script, it closes whatever is open.
    model.lm_head.weight[tokenizer.encode("]}")] = 0.1
    model.lm_head.weight[tokenizer.encode('"')] = 0.2
    for place in range(2, len(script)):
        model.lm_head.weight[script[place], script[place - 2 : place]] = 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def token_of(piece, pieces=ANSWER):
    [token] = tagged_tokenizer(pieces).encode(piece)
    return token

"""The tags that SGLang's reasoning parsers take out of an answer.

These parsers keep all other text as it is, and start where the tags in a continued message leave off.
The others, such as gpt-oss, do not, so their answers cannot be put together again.
"""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


_THINK = (
    *("deepseek-r1", "deepseek-v3", "deepseek-v4", "deepseek-v41", "dots", "flint", "gigachat35"),
    *("gigachat4", "glm45", "hunyuan", "interns1", "iquest_q1", "kimi_k2", "ling3", "mimo", "minimax"),
    *("nanbeige", "nemotron_3", "poolside_v1", "qwen3", "qwen3-thinking", "qwen4", "step3", "step3p5"),
    *("step5", "xing4_0"),
)
TAGS = dict.fromkeys(_THINK, Tags("<think>", "</think>")) | {
    "ernie55": Tags("<ernie:think>", "</ernie:think>"),
    "gemma4": Tags("<|channel>thought\n", "<channel|>"),
    "kimi": Tags("◁think▷", "◁/think▷"),
    "minimax-m3": Tags("<mm:think>", "</mm:think>"),
    "mistral": Tags("[THINK]", "[/THINK]"),
}

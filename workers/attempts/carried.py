"""The tokens that earlier attempts bring to an answer's usage."""

from dataclasses import dataclass

from tasks.engine import Json
from tasks.queue.token_usage import is_count


@dataclass(frozen=True)
class Carried:
    all_tokens: int = 0  # in the log
    tokens: int = 0  # of those, the ones that this attempt's engine will not count as its answer
    own_tokens: int = 0  # and of those, the ones of the choice that it continues
    reasoning_tokens: int = 0  # of `tokens`
    as_prompt: int = 0  # what the engine counts as prompt, though it is answer
    prompt_tokens: int | None = None  # of this choice's prompt, if an earlier engine told
    other_prompts: int = 0

    def own_prompt(self, counted: int) -> int:
        return self.prompt_tokens or max(0, counted - self.as_prompt)

    def mend(self, usage: Json) -> None:
        """Make the usage of an attempt that of the whole answer."""
        prompt = usage["prompt_tokens"] = (
            self.own_prompt(usage.get("prompt_tokens") or 0) + self.other_prompts
        )
        usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + self.tokens
        usage["total_tokens"] = prompt + usage["completion_tokens"]
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        # SGLang has the count of reasoning at the top.
        for holder in (usage, usage.get("completion_tokens_details")):
            if isinstance(holder, dict) and is_count(holder.get("reasoning_tokens")):
                holder["reasoning_tokens"] += self.reasoning_tokens

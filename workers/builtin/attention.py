"""Attention over a paged KV cache, plugged into transformers' models through `AttentionInterface`.

A step lays the new tokens of all its sequences end to end in one row. Every other layer treats tokens alike,
so only attention has to know which sequence each belongs to.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "inferq_paged"


@dataclass(frozen=True)
class SequenceSpan:
    """One sequence's part in a step."""

    row: int  # where its new tokens start in the step
    count: int
    places: torch.Tensor  # the place in the cache of each of its tokens, the new ones last


@dataclass(frozen=True)
class _Group:
    """Spans of equally many new tokens, which one call attends to."""

    rows: torch.Tensor
    size: int
    places: torch.Tensor  # size × the longest, flat
    mask: torch.Tensor | None  # size, 1, new tokens, the longest; added to the scores


class ForwardPass:
    def __init__(self, cache: torch.Tensor, spans: list[SequenceSpan]) -> None:
        self.cache = cache  # layer, place, key or value, head, width
        self.new_places = torch.cat([span.places[-span.count :] for span in spans]).to(cache.device)
        self._spans = spans
        self._groups: dict[int | None, list[_Group]] = {}

    def groups(self, window: int | None) -> list[_Group]:
        if window not in self._groups:
            self._groups[window] = [self._group(spans, window) for spans in self._partition(window)]
        return self._groups[window]

    def _partition(self, window: int | None) -> list[list[SequenceSpan]]:
        """Decoding spans of like length go together, while their keys and values stay small.

        On a CPU they should fit its L2 cache, where copying them out of their blocks costs next to nothing.
        """
        most_bytes = 1 << 20 if self.cache.device.type == "cpu" else 1 << 28
        most_places = most_bytes // self.cache[0, 0].nbytes
        parts: list[list[SequenceSpan]] = []
        for span in sorted((s for s in self._spans if s.count == 1), key=lambda s: -len(s.places)):
            longest = _reach(parts[-1][0], window) if parts else 0
            if (
                parts
                and longest * (len(parts[-1]) + 1) <= most_places
                and 2 * _reach(span, window) >= longest
            ):
                parts[-1].append(span)
            else:
                parts.append([span])
        return parts + [[span] for span in self._spans if span.count > 1]

    def _group(self, spans: list[SequenceSpan], window: int | None) -> _Group:
        device, count = self.cache.device, spans[0].count
        reaches = [_reach(span, window) for span in spans]
        longest = max(reaches)
        # Padding repeats a real place: unwritten memory may hold NaN, which no mask removes.
        places = torch.cat(
            [
                part
                for span, reach in zip(spans, reaches, strict=True)
                for part in (span.places[-reach:], span.places[-1:].expand(longest - reach))
            ]
        )
        mask = None
        if count > 1 or min(reaches) < longest:
            queries = torch.tensor(reaches, device=device)[:, None] + torch.arange(-count, 0, device=device)
            keys = torch.arange(longest, device=device)
            hidden = keys > queries[:, None, :, None]
            if window:
                hidden |= keys <= queries[:, None, :, None] - window
            mask = torch.zeros_like(hidden, dtype=self.cache.dtype).masked_fill_(hidden, -torch.inf)
        rows = torch.cat([torch.arange(span.row, span.row + count) for span in spans])
        return _Group(rows.to(device), len(spans), places.to(device), mask)


def _reach(span: SequenceSpan, window: int | None) -> int:
    """How many of a sequence's last tokens its new ones can see."""
    return min(len(span.places), window + span.count - 1) if window else len(span.places)


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    step: ForwardPass,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, head, token, width) and returns (1, token, head, width), as transformers' own do."""
    cache = step.cache[module.layer_idx]
    cache.index_copy_(0, step.new_places, torch.stack((key[0], value[0])).permute(2, 0, 1, 3))
    query = query[0].transpose(0, 1)
    output = query.new_empty(query.shape)
    heads, width = query.shape[1:]
    kv_heads = key.shape[1]
    for group in step.groups(sliding_window):
        seen = cache.index_select(0, group.places).view(group.size, -1, 2, kv_heads, width)
        keys, values = seen.permute(2, 0, 3, 1, 4).unbind()
        queries = query.index_select(0, group.rows)
        if len(queries) == group.size:
            # With one new token, the heads that share a key can stand in for tokens, and nothing is repeated.
            queries = queries.view(group.size, kv_heads, -1, width)
            result = _attend(queries, keys, values, group.mask, scaling, softcap).reshape(-1, heads, width)
        else:
            keys, values = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values))
            queries = queries.transpose(0, 1)[None]
            result = _attend(queries, keys, values, group.mask, scaling, softcap)[0].transpose(0, 1)
        output.index_copy_(0, group.rows, result)
    return output[None], None


def _attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float,
    softcap: float | None,
) -> torch.Tensor:
    if softcap is None:
        return scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=scaling)
    scores = torch.tanh(queries @ keys.transpose(2, 3) * scaling / softcap) * softcap
    if mask is not None:
        scores += mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, _paged_attention)

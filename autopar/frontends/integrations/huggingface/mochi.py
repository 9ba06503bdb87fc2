"""diffusers' Mochi attends row by row, to as many of the prompt's tokens as are real. That equals one masked call."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.operators import is_traced
from autopar.frontends.integrations.huggingface.sources import digest

_DIGEST = "d6f6747bb7f21564"


@contextmanager
def proven_mochi_attention() -> Iterator[None]:
    processor = getattr(sys.modules.get("diffusers.models.attention_processor"), "MochiAttnProcessor2_0", None)
    with ExitStack() as stack:
        if processor:
            theirs = processor.__call__

            def call(self: Any, *args: Any, **kwargs: Any) -> Any:
                is_equal = any(map(is_traced, (*args, *kwargs.values()))) and digest(theirs) == _DIGEST
                return _attend(*args, **kwargs) if is_equal else theirs(self, *args, **kwargs)

            stack.enter_context(patch.object(processor, "__call__", call))
        yield


def _attend(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    attention_mask: Tensor,
    image_rotary_emb: Any = None,
) -> tuple[Tensor, Tensor]:
    """The prompt's results come back with those of its real tokens first, and zeros for the others."""

    def heads(x: Tensor, layer: Any, norm: Any = None, turns: Any = None) -> Tensor:
        x = layer(x).unflatten(2, (attn.heads, -1))
        x = x if norm is None else norm(x)
        if turns is not None:
            (even, odd), (cos, sin) = x.float().unflatten(3, (-1, 2)).unbind(4), turns
            x = torch.stack([even * cos - odd * sin, even * sin + odd * cos], 4).to(x.dtype).flatten(3)
        return x

    video, text, turns, real = hidden_states, encoder_hidden_states, image_rotary_emb, attention_mask.flatten(1) != 0
    parts = (
        (heads(video, attn.to_q, attn.norm_q, turns), heads(text, attn.add_q_proj, attn.norm_added_q)),
        (heads(video, attn.to_k, attn.norm_k, turns), heads(text, attn.add_k_proj, attn.norm_added_k)),
        (heads(video, attn.to_v), heads(text, attn.add_v_proj)),
    )
    query, key, value = (torch.cat(pair, 1).transpose(1, 2) for pair in parts)
    out = F.scaled_dot_product_attention(query, key, value, F.pad(real, (video.shape[1], 0), value=True)[:, None, None])
    video, text = out.transpose(1, 2).flatten(2).split([video.shape[1], text.shape[1]], 1)
    order = (~real).byte().argsort(dim=1, stable=True)
    text = text.where(real[..., None], 0).gather(1, order[..., None].expand_as(text))
    return attn.to_out[1](attn.to_out[0](video)), attn.to_add_out(text) if hasattr(attn, "to_add_out") else text

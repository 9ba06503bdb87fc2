"""What Hugging Face's models mean by the names of their inputs."""

from __future__ import annotations

from typing import Any

from torch import nn

from autopar.runtime.interface import InputHint, InputHints

_MEDIA = (
    *("pixel_values", "pixel_values_videos", "pixel_attention_mask", "image_sizes", "image_grid_thw"),
    *("video_grid_thw", "second_per_grid_ts", "input_features", "feature_attention_mask"),
)
_HINTS: InputHints = {
    **dict.fromkeys(("inputs_embeds", "decoder_inputs_embeds", "seq_idx"), InputHint(fill=0)),
    "position_ids": InputHint(fill=0, numbers_documents=True),
    **dict.fromkeys(("labels", "shift_labels"), InputHint(fill=-100)),
    **dict.fromkeys(("token_type_ids", "mm_token_type_ids"), InputHint(fill=0, is_zero_if_absent=True)),
    **dict.fromkeys(_MEDIA, InputHint(dim=0, is_ragged=True)),
    ("position_ids", 3): InputHint(fill=0, dim=1),
    # In a mask of four dimensions, zero may mean that a position is seen. Multiple choice has three.
    ("attention_mask", 3): InputHint(fill=0),
    **{(name, 2): InputHint(fill=0, marks_tokens=True) for name in ("attention_mask", "decoder_attention_mask")},
    "logits_to_keep": InputHint(counts_from_end=True),
    "row_loss_weights": InputHint(dim=0),
}


def input_hints(module: nn.Module) -> InputHints:
    config = getattr(module, "config", None)
    text = getattr(config, "text_config", None) or config
    token = getattr(text, "pad_token_id", None)
    ids = InputHint(fill=token if isinstance(token, int) and 0 <= token < getattr(text, "vocab_size", token + 1) else 0)
    return {**_HINTS, "input_ids": ids, "decoder_input_ids": ids}


def read_generate(module: nn.Module, kwargs: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Ranks serve each other's shards wherever they are, so none needs to wait for the longest answer."""
    unsynced = {"synced_gpus": False} if kwargs.get("synced_gpus") else {}
    return hasattr(module, "generation_config"), kwargs | unsynced

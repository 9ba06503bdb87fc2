"""One made-up picture in each row of a vision-language model."""

from __future__ import annotations

import inspect
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.base.compat.tensors import base_of
from autopar.base.errors import AutoparError, OptionError
from autopar.frontends.compiler import optimized_trace
from autopar.ir.trace import Settings

_DEFAULT_SIDE = 16
"""In tokens, where the encoder takes any size."""
_BY_PICTURE = "flash_by_picture"
"""An encoder hands all pictures to an attention whose name has "flash" in it, and to any other one at a time."""


class Pictures:
    def __init__(self, model: Any, size: tuple[int, ...] | None, seq: int) -> None:
        self._model, vision = model, model.config.vision_config
        self._grid: tuple[int, ...] | None = None
        channels = getattr(vision, "in_channels", None) or getattr(vision, "num_channels", 3)
        if size is not None and len(size) != 2:
            raise OptionError("--size is a picture's height and width in pixels, such as 448x448, or 0 for text alone.")
        if "image_grid_thw" in inspect.signature(model.forward).parameters and hasattr(vision, "spatial_merge_size"):
            patch, merged = vision.patch_size, vision.spatial_merge_size
            side = min(_DEFAULT_SIDE, max(math.isqrt(seq // 4), 1)) * merged * patch
            self._grid = (1, *(max(round(pixels / patch / merged), 1) * merged for pixels in size or (side, side)))
            self.size = tuple(patches * patch for patches in self._grid[1:])
            self._shape = (math.prod(self._grid), channels * getattr(vision, "temporal_patch_size", 1) * patch**2)
        else:
            side = getattr(vision, "image_size", 224)
            self.size = (side, side) if isinstance(side, int) else tuple(side)
            self._shape = (channels, *self.size)  # type: ignore[assignment]
            if size not in (None, self.size):
                raise OptionError(f"This model takes only pictures of {self.size[0]}x{self.size[1]}. Leave --size out.")
        self.tokens = self._count_tokens()
        """Of one picture; none if its encoder needs inputs that are not made up here."""

    def _count_tokens(self) -> int:
        pixels = torch.empty(1, *self._shape, device="meta")
        settings = Settings(entry=partial(_features, self._model, self._grid))
        try:
            with torch.no_grad():
                return optimized_trace(self._model, (pixels,), {}, settings).joint.outputs[0].meta["value"].shape[1]
        except AutoparError:
            return 0

    def for_training(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """As the model's processor would give them."""
        config, ids = self._model.config, inputs["input_ids"]
        special = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
        plain = next(token for token in range(len(special) + 1) if token not in special)
        ids = ids.masked_fill(torch.isin(ids, torch.tensor([x for x in special if isinstance(x, int)])), plain)
        ids[:, : self.tokens] = config.image_token_id
        pixels, is_picture = torch.randn(len(ids), *self._shape), (ids == config.image_token_id).long()
        made = {"input_ids": ids, "pixel_values": pixels, "mm_token_type_ids": is_picture, "token_type_ids": is_picture}
        if self._grid:
            made |= {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": torch.tensor([self._grid] * len(ids))}
        return inputs | {
            name: x for name, x in made.items() if name in inspect.signature(self._model.forward).parameters
        }

    def for_planning(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """For the forward of ``fix_places``."""
        return inputs | {"pixel_values": torch.randn(len(inputs["input_ids"]), *self._shape)}

    def fix_places(self) -> None:
        """The model finds its pictures by reading tensors, which a plan cannot. So each row starts with its own."""
        model, grid, forward = self._model, self._grid, self._model.forward

        def with_pictures(input_ids: Tensor, pixel_values: Tensor, labels: Tensor | None = None, **_: Any) -> Any:
            features = _features(model, grid, pixel_values)
            text = model.get_input_embeddings()(input_ids[:, features.shape[1] :])
            return forward(inputs_embeds=torch.cat([features.to(text.dtype), text], 1), labels=labels)

        model.forward = with_pictures
        if grid:
            from transformers import AttentionInterface

            AttentionInterface.register(_BY_PICTURE, _attend_by_picture)
            model.config.vision_config._attn_implementation = _BY_PICTURE


def _features(model: Any, grid: tuple[int, ...] | None, pixels: Tensor) -> Tensor:
    """As (rows, tokens, width). Those meant for deeper layers are added in, so that their work counts."""
    given = (pixels.flatten(0, 1), torch.tensor([grid] * len(pixels), device=pixels.device)) if grid else (pixels,)
    found = model.get_image_features(*given, return_dict=True)
    parts = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    first, *others = (x if torch.is_tensor(x) else _unsplit(x) for x in parts)
    return sum(others, first).reshape(len(pixels), -1, first.shape[-1])


def _unsplit(pieces: Any) -> Tensor:
    """The tensor that was cut into pictures. Joining them again would hide from the planner that they are its rows."""
    whole = base_of(pieces[0])
    if whole is None or whole.numel() != sum(piece.numel() for piece in pieces):
        return torch.cat(list(pieces))
    return whole if whole.shape[-1] == pieces[0].shape[-1] else torch.cat(list(pieces))


def _attend_by_picture(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> tuple[Tensor, None]:
    """Over equal pictures, or equal windows of them."""
    length = math.gcd(settings["max_length_q"], query.shape[2])
    query, key, value = (x[0].unflatten(1, (-1, length)).transpose(0, 1) for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, scale=settings["scaling"])
    return out.transpose(1, 2).flatten(0, 1)[None], None

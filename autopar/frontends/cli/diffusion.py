"""A denoiser of diffusers and made-up inputs, from its config alone."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import torch

from autopar.base.errors import OptionError, did_you_mean
from autopar.frontends.cli.configs import change
from autopar.frontends.cli.source import Loaded

_TEXT_WIDTHS = (
    "caption_channels encoder_hid_dim joint_attention_dim text_dim text_embed_dim in_text_dim context_in_dim"
    " cross_attention_dim"
)
_FRAMES_FIRST = {"temporal_compression_ratio", "num_frames"}
"""A model with one of these entries takes a video's frames before its channels."""
_TOKEN_GRIDS = {"img_ids", "img_shapes", "num_frames"}
"""A model with one of these inputs takes its picture as a row of tokens."""
_USE_A_FUNCTION = "Write a function that returns (model, example_inputs), and pass module:function."


def read_denoiser(entries: dict[str, Any], changes: Mapping[str, str]) -> tuple[type, dict[str, Any]]:
    """The model's class and its arguments."""
    name = str(entries["_class_name"])
    known = [each for each in dir(diffusers) if each.endswith("Model") and ("Transformer" in each or "UNet" in each)]
    if name not in known:
        raise OptionError(
            f"{name!r} is no transformer or UNet of diffusers {diffusers.__version__}.{did_you_mean(name, known)} "
            "Give the config.json in a pipeline's transformer or unet folder."
        )
    model_class = getattr(diffusers, name)
    parameters = inspect.signature(model_class.__init__).parameters
    for key, text in changes.items():
        change(entries, key, text, parameters)
    return model_class, {key: value for key, value in entries.items() if key != "quantization_config"}


@dataclass(frozen=True)
class DenoiserSource:
    model_class: Any
    entries: dict[str, Any]
    rows: int
    seq: int | None
    """The tokens of the prompt."""
    size: tuple[int, ...] | None
    """Of the latent picture or video."""
    on_meta: bool

    def __call__(self) -> Loaded:
        device = "meta" if self.on_meta else "cpu"
        try:
            with torch.device(device):
                module = self.model_class.from_config(self.entries).to(device).train()
        except Exception as error:
            raise OptionError(f"{self.model_class.__name__} cannot be built from this config: {error}") from error
        size = self._size(module.config)

        def batch(step: int) -> dict[str, Any]:
            with torch.device(device):
                return self._inputs(module, size)

        note = f"The latent size is {'x'.join(map(str, size))}; --size changes it."
        return Loaded(module, batch, notes=() if self.size else (note,))

    def _size(self, config: Any) -> tuple[int, ...]:
        name = self.model_class.__name__
        is_video = any(word in name for word in ("3D", "Motion", "Temporal"))
        if "1D" in name:
            return self.size[-1:] if self.size else (config.get("sample_size") or 1024,)
        if self.size is None:
            side = config.get("sample_size") or (64 if self.on_meta else 8)
            plane = (side, side) if isinstance(side, int) else tuple(side)
            plane = config.get("sample_height", plane[0]), config.get("sample_width", plane[1])
            return (config.get("video_length") or (16 if self.on_meta else 2), *plane) if is_video else plane
        if len(self.size) != 2 + is_video or 0 in self.size:
            example = "frames, height and width, such as 21x60x104" if is_video else "height and width, such as 64x64"
            raise OptionError(f"--size of a {name} is its latent's {example}.")
        patch = config.get("patch_size") or 1
        patch = (config.get("patch_size_t") or 1, patch, patch) if isinstance(patch, int) else tuple(patch)
        takes_tokens = not _TOKEN_GRIDS.isdisjoint(inspect.signature(self.model_class.forward).parameters)
        if not takes_tokens and any(side % step for side, step in zip(self.size[::-1], patch[::-1], strict=False)):
            patches = "x".join(map(str, patch[-len(self.size) :]))
            raise OptionError(f"--size must be a multiple of the model's patches, which are {patches}.")
        return self.size

    def _inputs(self, module: Any, size: tuple[int, ...]) -> dict[str, Any]:
        config, rows, parameters = module.config, self.rows, inspect.signature(module.forward).parameters
        seq = self.seq or config.get("max_text_seq_length") or (77 if "sample" in parameters else 512)
        channels, tokens = config.get("in_channels"), math.prod(size)
        shape = (channels, *size) if _FRAMES_FIRST.isdisjoint(config) else (size[0], channels, *size[1:])
        shape = shape if _TOKEN_GRIDS.isdisjoint(parameters) else (tokens, channels)
        made: dict[str, Any] = {"timestep": torch.rand(rows)}
        made |= {name: torch.rand(rows, 2) for name in ("original_size", "target_size", "crop_coords")}
        made["added_time_ids"] = torch.rand(rows, 3)
        if isinstance(channels, int):
            made |= dict.fromkeys(("sample", "hidden_states"), torch.randn(rows, *shape))
        if width := next((config[x] for x in _TEXT_WIDTHS.split() if isinstance(config.get(x), int)), None):
            prompts = rows * size[0] if "use_motion_mid_block" in config else rows
            made["encoder_hidden_states"] = torch.randn(prompts, 1 if "num_frames" in config else seq, width)
        if control := config.get("vace_in_channels"):
            made["control_hidden_states"] = torch.randn(rows, control, *size)
        if config.get("concat_padding_mask"):
            made["padding_mask"] = torch.zeros(1, 1, *size[1:])
        if sound := config.get("audio_in_channels"):
            made |= {"audio_hidden_states": torch.randn(rows, 8 * size[0], sound), "audio_num_frames": 8 * size[0]}
            made["audio_encoder_hidden_states"] = made.get("encoder_hidden_states")
        if latent := config.get("in_visual_dim"):
            grid = [torch.arange(side // step) for side, step in zip(size, config.patch_size, strict=True)]
            made["hidden_states"] = torch.randn(rows, *size, 2 * latent + 1 if config.get("visual_cond") else latent)
            made |= {"visual_rope_pos": grid, "text_rope_pos": torch.arange(seq)}
        if pooled := config.get("pooled_projection_dim") or config.get("in_text_dim2"):
            made["pooled_projections"] = torch.randn(rows, pooled)
        if config.get("guidance_embeds"):
            made["guidance"] = torch.rand(rows)
        if classes := config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
            made["class_labels"] = torch.randint(classes, (rows,))
        if axes := len(config.get("axes_dims_rope") or ()):
            made |= {"img_ids": torch.rand(tokens, axes) * size[-1], "txt_ids": torch.zeros(seq, axes)}
        made |= {
            "img_shapes": [[(1, *size)]] * rows,
            **dict(zip(("width", "height", "num_frames"), size[::-1], strict=False)),
        }
        if config.get("addition_embed_type") == "text_time":
            pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
            made["added_cond_kwargs"] = {"text_embeds": torch.randn(rows, pooled), "time_ids": torch.rand(rows, 6)}
        elif getattr(module, "use_additional_conditions", False):
            made["added_cond_kwargs"] = {"resolution": torch.rand(rows, 2), "aspect_ratio": torch.rand(rows, 1)}
        required = [x.name for x in parameters.values() if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
        if "encoder_attention_mask" in required:
            made["encoder_attention_mask"] = torch.ones(rows, seq, dtype=torch.bool)
        if missing := [name for name in required if name not in made]:
            raise OptionError(f"autopar cannot make up the input {missing[0]!r} of this model. {_USE_A_FUNCTION}")
        return {name: made[name] for name in parameters if name in made}

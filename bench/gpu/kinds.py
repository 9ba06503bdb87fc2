"""Models other than a Llama on one GPU, beside their usual fast setup: ``python -m bench.gpu.kinds hybrid flux unet``.

Both sides have fp32 masters, bf16 products and fused AdamW. The hybrid's peer needs fla-core and liger-kernel.
``experts`` are two layers of Qwen3-30B-A3B's in float8, and their peer is autopar in bf16.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import hub_kernels
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import autopar
from autopar.frontends.cli.diffusion import DenoiserSource, read_denoiser
from bench.gpu.experts import QWEN3_30B
from bench.gpu.setup import CASES, GIB, TOY, Row, Setup

PREDICTION = 0.1
"""How far the plan's time may be off."""
SIDES = ("ours", "peer", "eager")
"""The last is autopar in bf16 without Inductor."""

Side = Callable[[Any, str, bool], nn.Module]
"""Takes the model, the name of its output, and whether it is a toy."""


class Kind(NamedTuple):
    build: Callable[[bool], tuple[nn.Module, dict[str, Any]]]
    ours: Side
    peer: Side
    target: float
    """The peer's time over ours."""


def _hybrid(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
    sizes = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 8}
    toy = TOY | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 16}
    config = transformers.Qwen3_5TextConfig(**(toy if is_toy else sizes), use_cache=False)
    tokens = torch.randint(config.vocab_size, (2, 16 if is_toy else 4096))
    return transformers.Qwen3_5ForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def _denoiser(name: str, rows: int, entries: dict[str, Any], toy: dict[str, Any]) -> Callable[[bool], Any]:
    def build(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
        found = read_denoiser({"_class_name": name, **entries, **(toy if is_toy else {})}, {})
        sizes = (2, 8, (8, 8)) if is_toy else (rows, None, (64, 64))
        module, batch, *_ = DenoiserSource(*found, *sizes, on_meta=False)()
        return module, batch(0)

    return build


def _convnext(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
    rows, depths, widths = (2, [1] * 4, [8] * 4) if is_toy else (128, [3, 3, 27, 3], [128, 256, 512, 1024])
    config = transformers.ConvNextConfig(depths=depths, hidden_sizes=widths, num_labels=1000)
    batch = {"pixel_values": torch.randn(rows, 3, 224, 224), "labels": torch.randint(1000, (rows,))}
    return transformers.ConvNextForImageClassification(config), batch


def _whisper(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
    rows, layers, width = (1, 1, 16) if is_toy else (16, 24, 1024)
    half = {"layers": layers, "attention_heads": 16, "ffn_dim": 4 * width}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    config = transformers.WhisperConfig(d_model=width, **sizes, use_cache=False)
    batch = {"input_features": torch.randn(rows, 80, 3000), "labels": torch.randint(1, 1000, (rows, 96))}
    return transformers.WhisperForConditionalGeneration(config), batch


def _t5(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
    rows, layers, width = (1, 1, 16) if is_toy else (16, 24, 1024)
    sizes = {"d_model": width, "d_ff": width * 11 // 4, "num_layers": layers, "num_heads": 16}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0, use_cache=False)
    batch = {name: torch.randint(1, 1000, (rows, length)) for name, length in (("input_ids", 512), ("labels", 128))}
    return transformers.T5ForConditionalGeneration(config), batch


class _ExpertLayers(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Qwen3MoeSparseMoeBlock(config) for _ in range(2))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.02)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for layer in self.layers:
            x = x + layer(x)
        return {"sample": x}


def _experts(is_toy: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Each expert gets the 2,048 rows that it would among eight ranks of 4,096 tokens."""
    sizes = QWEN3_30B | (TOY | {"moe_intermediate_size": 16} if is_toy else {})
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    x = torch.randn(8, 4 if is_toy else 4096, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    return _ExpertLayers(config), {"x": x}


def _ours(precision: str, model: nn.Module, output: str, is_toy: bool, backend: str = "inductor") -> nn.Module:
    backend = "eager" if is_toy else backend
    return autopar.compile(model, autopar.init_mesh(), precision=precision, backend=backend, outputs=[output])


def _compiled(model: nn.Module, _: str, is_toy: bool) -> Any:
    return model if is_toy else torch.compile(model)


@torch.library.custom_op("bench::dense", mutates_args=())
def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


_dense.register_fake(lambda x: x.new_empty(x.shape))


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _dense(grad)


def _compiled_flux(model: Any, output: str, is_toy: bool) -> Any:
    """torch 2.11 crashes if cuDNN's attention gets a slice as its gradient in some blocks and not in others."""
    for block in model.single_transformer_blocks:
        block.attn.register_forward_hook(lambda _, __, out: _DenseGradient.apply(out))
    return _compiled(model, output, is_toy)


def _with_kernels(model: Any, _: str, is_toy: bool) -> nn.Module:
    """Liger takes the head and the loss. Inside a compiled block its other kernels would only break the graph."""
    if not is_toy:
        import fla  # noqa: F401 (without it, transformers would take its slow reference)
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5

        # torch 2.11 tells compiled code that it is being exported, and transformers then takes that reference too.
        hub_kernels.is_torchdynamo_exporting = lambda: False
        apply_liger_kernel_to_qwen3_5(rope=False, rms_norm=False, swiglu=False, model=model)
        for block in model.model.layers:
            block.compile()
    return model


_TOY_FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
_TOY_UNET = {"block_out_channels": (32,) * 4, "layers_per_block": 1}
_FLUX = _denoiser("FluxTransformer2DModel", 2, {"num_layers": 3, "num_single_layers": 6}, _TOY_FLUX)
_UNET = _denoiser("UNet2DConditionModel", 16, {"cross_attention_dim": 768}, _TOY_UNET)
_BF16, _EAGER = partial(_ours, "bf16"), partial(_ours, "bf16", backend="eager")
KINDS = {
    "hybrid": Kind(_hybrid, _BF16, _with_kernels, 1.2),
    "flux": Kind(_FLUX, _BF16, _compiled_flux, 1.1),
    "unet": Kind(_UNET, _BF16, _compiled, 1.1),
    "convnext": Kind(_convnext, _BF16, _compiled, 1.0),
    "whisper": Kind(_whisper, _BF16, _compiled, 1.0),
    "t5": Kind(_t5, _BF16, _compiled, 1.0),
    "experts": Kind(_experts, partial(_ours, "fp8"), _BF16, 1.2),
}


def run(kind: Kind, setup: Setup, side: str) -> Row:
    torch.manual_seed(0)
    with setup.device:
        model, batch = kind.build(setup.toy)
    model, batch = model.to(setup.device), {name: x.to(setup.device) for name, x in batch.items()}
    output = "loss" if "labels" in batch else "sample"
    model = getattr(kind, side, _EAGER)(model, output, setup.toy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    is_planned = isinstance(model, autopar.ParallelModule)

    def backward() -> Tensor:
        with torch.autocast(setup.device.type, torch.bfloat16, enabled=not is_planned):
            result = model(**batch)[output]
        loss = result.square().mean() if result.ndim else result
        loss.backward()
        return loss.detach()

    def step() -> Tensor:
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    first = {"loss": float(backward()), "norm": float(nn.utils.clip_grad_norm_(model.parameters(), torch.inf))}
    optimizer.zero_grad()
    step()
    row = setup.measure(step) | setup.kernels(step) | first
    return row | ({"predicted_s": model.plan.step_time, "kernel_times": model.plan.kernel_times} if is_planned else {})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES[:2])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="list the kernels")
    parser.add_argument("--toy", action="store_true", help="tiny and not compiled, to try the script")
    args = parser.parse_args(argv)
    setup = Setup(CASES["llama-8b"], None, args.steps, args.toy)  # Only its clock is used.
    for name in args.kinds:
        times_s = {}
        for side in args.sides:
            row = run(KINDS[name], setup, side)
            times_s[side] = step_s = row["step_s"]
            print(f"{name}, {side}: {step_s * 1e3:.1f} ms in {row['peak_bytes'] / GIB:.1f} GiB")
            print(f"  kernels {row.get('kernels_s', 0) * 1e3:.1f} ms, host {row['host_s'] * 1e3:.1f} ms")
            print(f"  first loss {row['loss']:.5f}, with a gradient of norm {row['norm']:.5f}")
            if "predicted_s" in row:
                print(f"  predicted {row['predicted_s'] / step_s - 1:+.0%}; the target is within {PREDICTION:.0%}")
            if args.profile:
                print(row.get("kernel_times", ""), *row.get("profile", ()), sep="\n")
            sys.stdout.flush()
            gc.collect()
            torch.cuda.empty_cache()
        if {"ours", "peer"} <= times_s.keys():
            print(f"{name}: {times_s['peer'] / times_s['ours']:.2f} times the peer; the target is {KINDS[name].target}")


if __name__ == "__main__":
    main()

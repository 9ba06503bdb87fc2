"""What an expert would run in place of autopar: FSDP2 or DDP with compiled blocks, and what makes those faster."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import CausalLMOutput

from bench.common import replicate
from bench.gpu.setup import Setup, Step, Turn

_STEPS_BEFORE_CAPTURE = 11
"""DDP times its first ten, with events that a capture cannot read."""


class _LigerHead(nn.Module):
    """The head and the loss, on some rows at a time."""

    def __init__(self, head: nn.Linear) -> None:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        super().__init__()
        self.weight, self.loss = head.weight, LigerFusedLinearCrossEntropyLoss()

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.weight, hidden.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


class _WithChunkedLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config, self.model, self.lm_head = model.config, model.model, _LigerHead(model.lm_head)

    def forward(self, labels: Tensor, **inputs: Tensor) -> CausalLMOutput:
        return CausalLMOutput(loss=self.lm_head(self.model(**inputs).last_hidden_state, labels))


def _to_float8(model: nn.Module, recipe: str) -> Callable[[], Any]:
    """As torchtitan does it. Returns what follows each optimizer step."""
    from torchao import float8

    if recipe == "fp8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    else:
        config = float8.Float8LinearConfig.from_recipe_name("rowwise")
        torch._inductor.config.emulate_precision_casts = True
    float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")
    return partial(float8.precompute_float8_dynamic_scale_for_fsdp, model) if recipe == "fp8" else lambda: None


def _compiled(setup: Setup, model: Any, graphs: bool, chunks_loss: bool, fullgraph: bool) -> tuple[Any, nn.ModuleList]:
    """The model and its blocks. They are compiled, and so is a loss that is not chunked."""
    if graphs:  # Under its own name, transformers' attention makes a mask in a capture, and takes a slower kernel.
        AttentionInterface.register("unmasked", sdpa_attention_forward)
        model.set_attn_implementation("unmasked")
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    if not setup.toy:
        for block in blocks:
            block.compile(fullgraph=fullgraph)
        if setup.case.tokens:
            model.loss_function = torch.compile(model.loss_function)
    return _WithChunkedLoss(model) if chunks_loss else model, blocks


def _allocate(model: nn.Module, device: torch.device) -> None:
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


def _captured(make_step: Callable[[], Step]) -> Step:
    """The whole step as one CUDA graph, its update included."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step = make_step()
        for _ in range(_STEPS_BEFORE_CAPTURE):
            step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay(owner: Step = step) -> Tensor:
        graph.replay()
        return loss

    return replay


def fsdp2(
    setup: Setup,
    precision: str = "bf16",
    reshard: bool = False,
    graphs: bool = False,
    chunks_loss: bool = False,
    split: Callable[[nn.Module, DeviceMesh], set[nn.Parameter]] | None = None,
) -> Turn:
    """The last block and the head always stay gathered for backward. ``split`` lays out some parameters itself."""
    mesh, model = setup.join(), setup.build()
    after_step = (lambda: None) if precision == "bf16" else _to_float8(model, precision)
    policy, own = MixedPrecisionPolicy(torch.bfloat16, torch.float32), split and split(model, mesh)
    model, blocks = _compiled(setup, model, graphs, chunks_loss, fullgraph=not split)
    is_untied = setup.case.tokens and not model.config.tie_word_embeddings
    for module in (*((model.model.embed_tokens, model.lm_head) if is_untied else ()), *blocks, model):
        reshards = reshard and module in blocks[:-1]
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards, ignored_params=own)

    def turn() -> tuple[Step, Callable[[], Any]]:
        _allocate(model, setup.device)
        make_step = partial(setup.trainer, model, after_step, is_captured=graphs and not setup.toy)
        return _captured(make_step) if graphs and not setup.toy else make_step(), dict

    return turn


def ddp(setup: Setup, graphs: bool = False) -> Turn:
    setup.join()
    model, _ = _compiled(setup, setup.build(), graphs, chunks_loss=False, fullgraph=True)
    model.forward = torch.autocast(setup.device.type, torch.bfloat16, cache_enabled=False)(model.forward)

    def make_step() -> Step:
        _allocate(model, setup.device)
        model.tie_weights()
        replicated = replicate(model, init_sync=False)
        replicated.register_comm_hook(None, noop_hook)  # The fake backend's results have no tensors.
        replicated.config = model.config
        return setup.trainer(replicated, is_captured=graphs and not setup.toy)

    return lambda: (_captured(make_step) if graphs and not setup.toy else make_step(), dict)

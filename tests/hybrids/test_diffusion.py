"""Diffusion transformers train as in one process, split by rows, by heads and by tokens."""

import pytest
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from autopar.base.errors import TraceError
from autopar.strategies import manual
from tests.capture.replay import trace_of
from tests.ranks import on_ranks
from tests.runtime.tools import assert_same, twins

pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "num_layers": 1}
FLUX = {"_class_name": "FluxTransformer2DModel", **HEADS, "num_single_layers": 1, "axes_dims_rope": [4, 4, 4]}
FLUX |= {"joint_attention_dim": 8, "pooled_projection_dim": 8}
WAN = {"_class_name": "WanTransformer3DModel", **HEADS, "out_channels": 4, "text_dim": 8, "ffn_dim": 32, "freq_dim": 8}
MOCHI = {"_class_name": "MochiTransformer3DModel", **HEADS, "num_layers": 2, "pooled_projection_dim": 8}
MOCHI |= {"text_embed_dim": 16, "time_embed_dim": 8}
COG = {"_class_name": "CogVideoXTransformer3DModel", **HEADS, "attention_head_dim": 16, "out_channels": 4}
COG |= {"time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": 16}


def _denoiser(entries, size):
    from autopar.frontends.cli.diffusion import DenoiserSource, read_denoiser

    module, batch, *_ = DenoiserSource(*read_denoiser(entries, {}), 2, 16, size, on_meta=False)()
    inputs = batch(0)
    if (mask := inputs.get("encoder_attention_mask")) is not None:
        mask[0, 11:] = mask[1, :2] = mask[1, 5:7] = False
    return module, inputs


def _train(entries, size, strategies):
    for strategy in strategies:
        (module, inputs), results, work = _denoiser(entries, size), [], []
        plain, model = twins(module, (2,), example_inputs=inputs, strategy=strategy)
        for each in (model, plain):
            with FlopCounterMode(display=False) as counter:
                results.append(each(**inputs).sample)
                results[-1].sin().mean().backward()
            work.append(
                sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm"))
            )
        assert_close(*results, rtol=1e-4, atol=1e-5)
        assert_same(plain, model)
        assert len(model.plans) == 1 and not model.plan.fallbacks
        assert work[0] < 0.6 * work[1], (strategy, work)


def test_fluxs_tokens_are_split():
    on_ranks(_train, 2, FLUX, (8, 10), [manual(cp=2)])


@pytest.mark.slow
def test_fluxs_rows_and_heads_are_split():
    on_ranks(_train, 2, FLUX, (8, 10), [manual(dp=2, zero=3), manual(tp=2)])


@pytest.mark.parametrize("entries", [WAN, MOCHI, COG], ids=["wan", "mochi", "cog"])
def test_a_videos_tokens_are_split(entries):
    on_ranks(_train, 2, entries, (2, 12, 16), [manual(cp=2)])


def test_an_edit_of_mochis_attention_is_not_passed_over(monkeypatch):
    module, inputs = _denoiser(MOCHI, (1, 2, 2))
    before, processor = trace_of(module, **inputs), type(module.transformer_blocks[0].attn1.processor)
    assert before.is_current()
    monkeypatch.setattr(processor, "__call__", lambda *args, call=processor.__call__, **more: call(*args, **more))
    assert not before.is_current()
    with pytest.raises(TraceError, match="depends on data"):
        trace_of(module, **inputs)

"""Packed tokens under CUDA graphs and Inductor: lengths change, and nothing is recorded or compiled again."""

import copy
import os

import pytest
import torch

import autopar
from autopar.codegen.inductor import Region
from autopar.codegen.replay.recorder import CallRecorder
from autopar.ops.kernels import library
from autopar.runtime.batch import rounding
from tests.gpu import pretend
from tests.gpu.nccl import on_nccl_ranks
from tests.gpu.test_replay import no_warnings
from tests.ranks import on_new_ranks
from tests.sequences.test_padding import EAGER, Reading, bert, classifier, decoder, padded_batch, t5

MODELS = {
    "decoder": lambda: Reading(decoder("Qwen3", head_dim=16)),
    "encoder": lambda: Reading(bert("ForMaskedLM")),
    "dropout": lambda: Reading(bert("ForMaskedLM", 0.01)),
    "eager": lambda: Reading(decoder("Gemma2", head_dim=16, sliding_window=8, **EAGER)),
    "classifier": lambda: Reading(classifier(head_dim=16)),
    "T5": lambda: Reading(t5()),
    "wide": lambda: Reading(decoder(hidden_size=64, intermediate_size=128, head_dim=16)),
}


def counted(owner, name):
    calls, method = [], getattr(owner, name)
    setattr(owner, name, lambda *args: calls.append(1) or method(*args))
    return calls


def train(name, tolerance, **options):
    if not torch.cuda.is_available():
        os.environ["AUTOPAR_TRANSPORT"] = "torch"
        pretend.install()
    library._FEWEST_TRITON_ELEMENTS, mesh = 0, autopar.init_mesh()
    rounding._STEPS_TO_RECORD = 100
    plain = MODELS[name]().to(mesh.device_type)
    model = autopar.compile(copy.deepcopy(plain), mesh, strategy="zero3", cuda_graphs=True, **options)
    recordings, compilations = counted(CallRecorder, "record"), counted(Region, "_compile")
    with no_warnings():
        for number, length in enumerate((40, 41, 42, 43, 39, 47, 35)):
            spans = [(0, length), (0, 60 - length), (3, 20), (0, 9 + number)]
            batch = padded_batch(spans, length)
            if name == "eager":  # Each query must see a key.
                batch["attention_mask"][[0, 2, 2, 2], [length - 2, 0, 1, 2]] = 1
            elif name == "classifier":
                batch |= {"input_ids": batch["input_ids"] * batch["attention_mask"], "labels": torch.arange(4) % 2}
            batch = {key: x.to(mesh.device_type) for key, x in batch.items()}
            with pretend.counting_replays() as played:
                losses = [each(**batch) for each in (plain, model)]
                for loss in losses:
                    loss.backward()
            torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
            exact = torch.cat([p.grad.flatten() for p in plain.parameters()])
            ours = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()])
            assert (ours - exact).norm() < tolerance * exact.norm()
            for each in (plain, model):
                each.zero_grad()
            if number == 2:
                recordings.clear(), compilations.clear()
    assert len(model.plans) == 2 and "widths" in model.plan.decisions and not compilations
    assert name == "T5" or (played and not recordings)


def test_one_recording_serves_all_lengths():
    on_new_ranks(train, 2, "decoder", 1e-4)


def _on_gpus(name, tolerance, options):
    train(name, tolerance, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "ranks", "tolerance", "options"),
    [
        ("decoder", 2, 0.05, {"precision": "bf16"}),
        ("decoder", 1, 0.05, {"precision": "bf16", "backend": "inductor"}),
        ("encoder", 1, 1e-3, {}),
        ("dropout", 1, 0.4, {"precision": "bf16"}),
        ("eager", 1, 0.05, {"precision": "bf16"}),
        ("classifier", 1, 0.05, {"precision": "bf16"}),
        ("T5", 1, 1e-3, {}),
        ("T5", 1, 0.15, {"precision": "bf16"}),
        ("wide", 1, 0.2, {"precision": "fp8"}),
        ("wide", 1, 0.2, {"precision": "fp8-rowwise"}),
    ],
    ids=["bf16", "inductor", "fp32", "dropout", "eager", "classifier", "T5", "T5 in bf16", "fp8", "fp8-rowwise"],
)
def test_on_gpus(name, ranks, tolerance, options):
    on_nccl_ranks(_on_gpus, ranks, name, tolerance, options)

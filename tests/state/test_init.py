"""``init_sharded`` gives the bits of an ordinary build."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import autopar
from autopar.state.parameters import parking
from tests.cases.models import CASES
from tests.ranks import on_ranks


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 9, padding_idx=21)
        self.head = nn.Linear(9, 37, bias=False)
        self.head.weight = self.embed.weight
        self.truncated, self.orthogonal, self.written, self.replaced, self.eye = (nn.Linear(11, 7) for _ in range(5))
        nn.init.trunc_normal_(self.truncated.weight, std=1.0)
        nn.init.orthogonal_(self.orthogonal.weight)
        nn.init.eye_(self.eye.weight)
        self.written.weight.data.normal_(0, 0.02).div_(3)
        self.written.weight.data[2:5].uniform_()
        self.written.weight.data[:, 3] = 1
        self.written.weight.data[1] = torch.arange(11.0)
        self.replaced.weight.data = torch.randn(7, 11) * self.written.weight.std()
        with torch.no_grad():
            self.replaced.bias.copy_(self.written.bias)
            self.eye.bias += torch.tensor([self.truncated.weight[0, 0], self.written.weight[6, 0]]).sum()
        self.view = self.orthogonal.weight.detach().T
        self.corner = self.truncated.weight.tolist()[-1][-1]
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
        nn.init.xavier_normal_(self.encoder.layers[1].linear1.weight)
        self.normed = nn.Sequential(weight_norm(nn.Conv1d(3, 5, 3)), spectral_norm(nn.Linear(6, 5)), nn.BatchNorm1d(5))
        self.recurrent = nn.LSTM(4, 5)
        self.narrow = nn.Linear(13, 10).to(torch.bfloat16)
        self.half_made = nn.Parameter(torch.empty(9, 17, dtype=torch.bfloat16))
        nn.init.normal_(self.half_made)
        self.gain = nn.Parameter(torch.randn(()))
        self.token = nn.Parameter(torch.randn(1, 1, 6), requires_grad=False)
        self.register_buffer("noise", torch.randn(4))


def language_models():
    import transformers as hf

    sizes = {"vocab_size": 51, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 3}
    llama = hf.LlamaConfig(intermediate_size=24, tie_word_embeddings=True, **sizes)
    return nn.ModuleList([hf.LlamaForCausalLM(llama), hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=9, **sizes))])


def assert_built_alike(build, mesh, **options):
    torch.manual_seed(1)
    whole, after = build(), torch.rand(3)
    torch.manual_seed(1)
    with autopar.init_sharded(mesh, **options) as built:
        model = build()
    assert torch.equal(torch.rand(3), after)
    assert built.parameter_count == sum(parameter.numel() for parameter in whole.parameters())
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        assert isinstance(ours, DTensor) and ours.requires_grad == theirs.requires_grad, name
        assert ours.ndim == 0 or len(ours.to_local()) <= -(-len(ours) // mesh.size()), name
        assert torch.equal(autopar.to_global(ours).cpu(), theirs.to(options.get("dtype")).cpu()), name
    for (name, ours), theirs in zip(model.named_buffers(), whole.buffers(), strict=True):
        assert torch.equal(ours, theirs), name
    return model, whole


def on_some_ranks(shape):
    mesh = autopar.init_mesh(shape)
    parking.MIN_PARKED_BYTES, parking.BLOCK_ELEMENTS = 0, 32
    model, whole = assert_built_alike(Awkward, mesh)
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.view, whole.view) and model.corner == whole.corner
    assert_built_alike(lambda: copy.deepcopy(nn.Linear(5, 7)), mesh, dtype=torch.bfloat16)
    if shape == (3,):
        assert_built_alike(lambda: nn.ModuleList(case()[0] for case in CASES.values()), mesh)
        return

    gather, parking.local_in = parking.local_in, None
    assert_built_alike(language_models, mesh)
    parking.local_in = gather

    torch.manual_seed(0)
    first = nn.Linear(6, 8)
    torch.manual_seed(dist.get_rank())
    with autopar.init_sharded(mesh):
        model = nn.Linear(6, 8)
    assert torch.equal(autopar.to_global(model.weight), first.weight) and torch.initial_seed() == dist.get_rank()

    np.random.seed(dist.get_rank())
    with autopar.init_sharded(mesh):
        model = nn.ParameterList([torch.from_numpy(np.random.rand(8, 6))])
        random.seed(7)
    assert autopar.to_global(model[0]).tolist() == np.random.RandomState(0).rand(8, 6).tolist()
    assert dist.get_rank() == 0 or np.random.rand() == np.random.RandomState(dist.get_rank()).rand()
    assert random.random() == random.Random(7).random()
    with autopar.init_sharded(mesh, device="meta", dtype=torch.bfloat16) as built:
        model = nn.Linear(6, 8)
    assert model.weight.is_meta and model.weight.dtype is torch.bfloat16 and built.parameter_count == 56

    with pytest.raises(KeyError), autopar.init_sharded(mesh):
        model = nn.Linear(6, 8)
        raise KeyError
    assert model.weight.tolist() == [] and type(nn.Linear(6, 8).weight) is nn.Parameter
    with pytest.raises(autopar.RankMismatchError, match=r"but Linear.weight .* on rank 2"), autopar.init_sharded(mesh):
        model = nn.Linear(6, 8 + (dist.get_rank() == 2))


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_weights_are_those_of_an_ordinary_build(shape):
    on_ranks(on_some_ranks, 3 if shape == (3,) else 4, shape)

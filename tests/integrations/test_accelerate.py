import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import autopar
from tests.integrations.tools import OPTIONS, assert_sharded, llama, on_job, sentences, tokenizer

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")


class Tagger(nn.Module):
    """It computes its own loss, and nothing tells which input holds the targets."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(48, 16), nn.Linear(16, 48))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, tokens, targets):
        return nn.functional.cross_entropy(self.body(tokens).flatten(0, 1) * self.scale, targets.flatten())


def train(model, attached, save=None, load=None):
    """What this rank sees in a loop that starts or ends at a checkpoint."""
    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    if attached:
        autopar.attach(accelerator, **OPTIONS)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    loader = DataLoader([{"input_ids": row} for row in sentences(16)], batch_size=2, collate_fn=collator)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    is_tagger = isinstance(model, Tagger)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if load:
        accelerator.load_state(load)
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch["input_ids"], batch["labels"]) if is_tagger else model(**batch).loss
            accelerator.backward(loss)
            seen.append(loss.item())
            if is_tagger:
                model.module.scale.data.lerp_(loss.detach() / 4, 0.5)
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
    if attached:
        assert_sharded(model)
    if save:
        accelerator.save_state(save)
        if not is_tagger:
            accelerator.unwrap_model(model).save_pretrained(
                save / "final", is_main_process=accelerator.is_main_process, save_function=accelerator.save
            )
        dist.barrier()
    return seen, {name: value.cpu() for name, value in accelerator.get_state_dict(model).items()}


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.seen = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.seen += x.sum().item()
        return super().forward(x).sum()


def keeps_its_own_buffers():
    handler = accelerate.DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[handler])
    autopar.attach(accelerator, **OPTIONS)
    model = accelerator.prepare(Counting())
    for _ in range(2):
        accelerator.backward(model(torch.full((2, 4), 1.0 + dist.get_rank())))
    copy.deepcopy(model)(torch.ones(2, 4))
    assert model.seen == 16 * (1 + dist.get_rank())


def beside_ddp(folder):
    keeps_its_own_buffers()
    for number, make in enumerate((lambda: llama(tie_word_embeddings=True), Tagger)):
        ours, theirs = folder / f"autopar {number}", folder / f"ddp {number}"
        expected = train(make(), False, save=theirs)
        torch.testing.assert_close(train(make(), True, save=ours), expected, rtol=1e-4, atol=1e-5)
        if number == 0:
            final = transformers.AutoModelForCausalLM.from_pretrained(ours / "final")
            torch.testing.assert_close(final.state_dict(), expected[1])
        expected = train(make(), False, load=ours)
        torch.testing.assert_close(train(make(), True, load=(theirs, ours)[number]), expected, rtol=1e-4, atol=1e-5)

    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
    with pytest.raises(autopar.AutoparError, match=r"autopar.attach\(accelerator\)"):
        accelerator.prepare(autopar.compile(Tagger(), **OPTIONS))
    accelerator.prepare(Tagger())
    with pytest.raises(autopar.OptionError, match="before prepare"):
        autopar.attach(accelerator)


def test_each_rank_sees_ddps_losses_and_either_resumes_the_others_state(tmp_path):
    on_job(beside_ddp, 2, tmp_path)

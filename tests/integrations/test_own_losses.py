"""Under a trainer, a model's loss is that of the rank's own rows, whatever the script then does to it."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.integrations.tools import arguments, beside_ddp, llama, on_job, sentences, tokenizer

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def scaled_losses(folder):
    class Scaling(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
            self.losses = [*getattr(self, "losses", ()), loss.item()]
            return (inputs["input_ids"][0, 0] % 5 - 2) * loss + loss.square()

    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, **kwargs):
            result = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            result.loss = result.loss + result.logits[:, 0].square().mean()
            return result

    class Unnamed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, **kwargs):
            return super().forward(input_ids, attention_mask, labels=labels, **kwargs).loss, attention_mask.sum()

    def train(kind, make_model, **options):
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        rows = [{"input_ids": row} for row in sentences(16)]
        return beside_ddp(lambda name: kind(make_model(), arguments(folder / name), collator, rows), **options)

    for options in ({}, {"strategy": "auto", "stages": 2, "microbatches": 2}):
        ours, theirs = train(Scaling, lambda: llama(num_hidden_layers=2), **options)
        torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-4, atol=1e-5)
        # A second forward in backward would have needed a compilation of its own.
        assert [plan.model for plan in ours.model_wrapped.plans] == ["LlamaForCausalLM"]
    train(transformers.Trainer, lambda: Penalised(llama().config))
    train(transformers.Trainer, lambda: Unnamed(llama().config), fallback="whole")


def test_a_script_may_do_anything_to_the_loss(tmp_path):
    on_job(scaled_losses, 2, tmp_path)


def other_models(folder, is_thorough):
    def train(kind, labels, is_one_graph=True, **settings):
        def collate(rows):
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
            ids = torch.nn.functional.pad(ids, (0, 14 - ids.shape[1])) if "Question" in kind else ids
            ids = torch.stack([ids, ids.roll(1, 0)], 1) if "Choice" in kind else ids
            targets = labels(ids) if "Question" in kind else {"labels": labels(ids)}
            return {"input_ids": ids, "attention_mask": (ids > 0).long(), **targets}

        def trainer(name):
            model = llama(kind=kind, **settings)
            if not is_one_graph:  # A loss that is no sum of the rows' terms.
                model.loss_function = lambda labels, pooled_logits, **_: cross_entropy(pooled_logits, labels).sqrt()
            given = arguments(folder / name, remove_unused_columns=False, max_steps=2)
            return transformers.Trainer(model, given, collate, sentences(8))

        ours = beside_ddp(trainer)[0].model_wrapped
        assert bool(ours._context.ran_python) != is_one_graph, kind
        assert "__getattribute__" not in vars(torch.nn.Module), "tracing has left its reader on every module"
        return any("autopar.pack" in graph.code for graph in ours.graphs)

    def some_tokens(ids):
        return ids.masked_fill((ids == 0) | (ids % 3 == 0), -100)

    def answers(ids):
        """Some lie past the end."""
        return {"start_positions": ids[:, 0] % 3, "end_positions": 5 + ids[:, 1] % 12 * torch.arange(len(ids))}

    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    if not is_thorough:
        train("BertForQuestionAnswering", answers, **still)
        assert train("BertForMaskedLM", some_tokens, **still)
        train("LlamaForSequenceClassification", lambda ids: ids[:, 0] % 2, is_one_graph=False)
        return
    assert train("BertForSequenceClassification", lambda ids: ids[:, 0] % 2, **still)
    assert train("BertForSequenceClassification", lambda ids: ids[:, 0] / 9, num_labels=1, **still)
    train("BertForMultipleChoice", lambda ids: ids[:, 0, 0] % 2, **still)
    sizes = {f"{side}coder_{name}": 2 for side in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    assert train("BartForConditionalGeneration", some_tokens, dropout=0.0, **sizes)
    assert train("LlamaForSequenceClassification", lambda ids: ids[:, 0] % 2)


@pytest.mark.parametrize("is_thorough", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_model_of_transformers_is_one_graph(tmp_path, is_thorough):
    on_job(other_models, 2, tmp_path, is_thorough)

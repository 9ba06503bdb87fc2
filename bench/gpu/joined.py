"""What an expert sets up for ragged rows: they are joined into one, and attention is told their borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

BUCKET = 512
"""A CUDA graph needs fixed sizes, so the tokens are filled up to a multiple of this."""


def join(rows: Sequence[Tensor], is_encoder: bool, is_filled: bool) -> dict[str, Tensor]:
    rows, classes = list(rows), torch.stack([row[0] % 2 for row in rows])
    if is_filled:
        rows.append(torch.zeros(BUCKET - sum(map(len, rows)) % BUCKET, dtype=torch.long))
    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
    borders = torch.tensor([0, *map(len, rows)]).cumsum(0).int()
    labels = classes if is_encoder else ids.masked_fill((positions == 0) | (ids == 0), -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "cu_seq_lens_q": borders}


class JoinedBert(nn.Module):
    """BERT's own forward pools one token a row. The attention kernel has no dropout, which saves this side work."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, position_ids: Tensor, labels: Tensor, cu_seq_lens_q: Tensor) -> Any:
        bert = self.model.bert
        hidden = bert.embeddings(input_ids, torch.zeros_like(input_ids), position_ids)
        for block in bert.encoder.layer:
            hidden = block(hidden, cu_seq_lens_q=cu_seq_lens_q)
        pooled = bert.pooler(hidden[0, cu_seq_lens_q[: len(labels)], None])
        return {"loss": nn.functional.cross_entropy(self.model.classifier(self.model.dropout(pooled)), labels)}


def use_borders(model: Any, longest: int, is_compiled: bool) -> nn.Module:
    from torch.nn.attention.varlen import varlen_attn

    is_encoder = isinstance(model.config, transformers.BertConfig)

    def attend(_: nn.Module, *tensors: Any, cu_seq_lens_q: Tensor, **__: Any) -> tuple[Tensor, None]:
        heads = tensors[0].shape[1]
        query, key, value = (x[0].transpose(0, 1).bfloat16() for x in tensors[:3])
        if key.shape[1] != heads:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        sizes = cu_seq_lens_q, cu_seq_lens_q, longest, longest
        return varlen_attn(query, key, value, *sizes, window_size=(-1, -1 if is_encoder else 0))[None], None

    transformers.AttentionInterface.register("borders", attend)
    model.set_attn_implementation("borders")
    model.config.use_cache = False
    for block in model.modules() if is_compiled else ():
        if isinstance(block, transformers.GradientCheckpointingLayer):
            block.compile(dynamic=True)
    return JoinedBert(model) if is_encoder else model


class GraphedTrainer(transformers.Trainer):
    """Forward and backward are one CUDA graph for each size. Liger's loss waits for the device, so it is compiled."""

    model: Any
    accelerator: Any

    def record(self, batches: Sequence[dict[str, Tensor]]) -> None:
        """Before training, the largest first, so that the others fit its memory."""
        if isinstance(self.model, transformers.PreTrainedModel) or hasattr(self.model, "get_base_model"):
            getattr(self.model, "get_base_model", lambda: self.model)().loss_function = _compiled_loss
        self._trained = [parameter for parameter in self.model.train().parameters() if parameter.requires_grad]
        self._gradients = [torch.empty_like(parameter) for parameter in self._trained]
        self._graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size, batch in sorted({batch["input_ids"].numel(): batch for batch in batches}.items(), reverse=True):
            with torch.cuda.stream(stream):
                inputs, graph = {name: x.cuda() for name, x in batch.items()}, torch.cuda.CUDAGraph()
                self._gradients_of(inputs)
            with torch.cuda.graph(graph, pool, stream):
                self._graphs[size] = graph, inputs, self._gradients_of(inputs)

    def _gradients_of(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = self.model(**inputs)["loss"]
        torch._foreach_copy_(self._gradients, torch.autograd.grad(loss, self._trained))
        return loss.detach()

    def training_step(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> Tensor:
        graph, places, loss = self._graphs[inputs["input_ids"].numel()]
        for name, place in places.items():
            place.copy_(inputs[name])
        graph.replay()
        for parameter, gradient in zip(self._trained, self._gradients, strict=True):
            parameter.grad = gradient
        return loss.clone()


@torch.compile(dynamic=True)
def _compiled_loss(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    return nn.functional.cross_entropy(logits[0].float(), labels[0].roll(-1))

"""For each inference about dead tokens, the smallest model in which it would be wrong."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.ranks import on_ranks
from tests.runtime.tools import twins
from tests.sequences.test_padding import CLASSES, ByHand, hide_keys, padded_batch, step


def past(dtype=torch.float32):
    return torch.ones(12, 12, dtype=dtype).tril()


class Encoder(nn.Module):
    """One masked attention, and a loss of its output, the mask with a last dimension of 1, and the labels."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.query, self.loss = nn.Embedding(CLASSES + 1, 8), nn.Linear(8, 8), loss

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        q = self.query(x).unflatten(2, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q, attention_mask.bool()[:, None, None])
        return self.loss(x + mixed.transpose(1, 2).flatten(2), attention_mask[..., None], labels)


class Shifted(Encoder):
    """Its padding is 0 in the input, and the last entry of the table."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids + (1 - attention_mask) * CLASSES, attention_mask, labels)


class Stored(nn.Module):
    def __init__(self, use, numbers):
        super().__init__()
        self.use, self.numbers = use, nn.Buffer(torch.tensor(numbers))

    def forward(self, scores, mask):
        return hide_keys(self.use(scores, self.numbers), mask)


@torch.library.custom_op("inferences::gate_backward", mutates_args=())
def gate_backward(grad: torch.Tensor) -> torch.Tensor:
    return grad + 1


gate_backward.register_fake(torch.empty_like)


def total(x, mask, *_):
    return (x.sin() * mask).sum()


def averaged(loss, x, mask, _):
    return loss((x * mask).sigmoid(), x.detach().cos().abs() * mask)


def gates(x):
    return x.masked_fill(x < x.topk(2).values[..., 1:], -torch.inf).softmax(-1)


LOSSES = (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss, F.binary_cross_entropy)
PACKED = {
    **{loss.__name__: Encoder(functools.partial(averaged, loss)) for loss in LOSSES},
    "margins": Encoder(lambda x, mask, y: F.multi_margin_loss((x * mask).flatten(0, 1), y.flatten() % 8)),
    "gates that are zero": Encoder(lambda x, mask, _: total(x, mask) * (gates(x.detach() * mask) > 0).float().mean()),
    "a first score": Encoder(lambda x, *_: x.sum(-1)[:, 0].sin().sum()),
    "a sum for an index": Shifted(total),
    "a scale after the mask": ByHand(lambda scores, mask: hide_keys(scores, mask, -1e20) / 2),
    "a stored scale": ByHand(Stored(torch.mul, 0.5)),
    "stored slopes": ByHand(Stored(lambda scores, slopes: scores + slopes[:, None, None] * torch.arange(12), [1.0, 2])),
}
PADDED = {
    "other rows' last tokens": Encoder(
        lambda x, mask, _: x.sum(-1).gather(1, (mask.squeeze(-1).sum(1) - 1).expand(8, 8)).sin().sum()
    ),
    "a large offset": Encoder(lambda x, _, y: (x[..., 0] * (y.abs() * 10**6 - 7 * 10**7 >= 0)).sin().sum()),
    "underflow": Encoder(lambda x, mask, _: (x * ((x + (1.0 - mask) * -1e9).exp() == 0)).sin().sum()),
    "an operator's name": Encoder(lambda x, *_: (x * gate_backward(torch.zeros(8))).sin().sum()),
    "scores below the mask": ByHand(lambda scores, mask: hide_keys((scores - 9) * 2e4, mask, -1e5)),
    "a stored low number": ByHand(Stored(lambda scores, low: scores.where(past(torch.bool), low), -1e9)),
    "a stored factor of a mask": ByHand(Stored(lambda scores, low: scores + low * (1 - past()), -1e12)),
    "a mask in two factors": ByHand(lambda scores, mask: hide_keys(scores - (1 - past()) * 2e4 * 2e4 * 9, mask)),
    "a mask by a tiny divisor": ByHand(lambda scores, mask: hide_keys(scores - (1 - past()) / 1e-12, mask)),
    "a mask by a zero divisor": ByHand(lambda scores, mask: hide_keys(scores - 1 / past(), mask)),
    "a mask that is turned": ByHand(
        lambda scores, mask: hide_keys(scores + torch.zeros(12, 12).masked_fill(past().T == 0, -1e12).T, mask)
    ),
    "stored hidden keys": ByHand(Stored(lambda scores, bias: scores + bias[:12], [-1e12] * 3 + [0.0] * 13)),
    "a mask of exponentials": ByHand(lambda scores, mask: hide_keys(scores - (40 - 40 * past()).exp(), mask)),
    "a mask of powers": ByHand(lambda scores, mask: hide_keys(scores - (900 - 900 * past()) ** 4, mask)),
    "a mask of two tensors": ByHand(lambda scores, mask: hide_keys(scores - (x := 2e4 - 2e4 * past()) * x * 9, mask)),
    "a mask that a layer weighs": ByHand(
        lambda scores, mask: hide_keys(scores - 1 / (past() * scores.detach().abs()), mask)
    ),
    "stored integers": ByHand(Stored(torch.add, ((past(torch.long) - 1) * 10**12).tolist())),
    "a mask of integers": ByHand(lambda scores, mask: hide_keys(scores + (past(torch.long) - 1) * 10**12, mask)),
}


def _compare():
    batch = padded_batch()
    batch |= {"input_ids": batch["input_ids"] * batch["attention_mask"], "labels": batch["labels"].roll(-1, 1)}
    packed = {name for name, model in (PACKED | PADDED).items() if step(*twins(model), batch).widths}
    assert packed == PACKED.keys()


def test_results_and_gradients_are_those_of_padded_rows():
    on_ranks(_compare, 1)

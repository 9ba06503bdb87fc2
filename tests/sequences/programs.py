"""Small random models of padded rows. Each step is one that users write, or a near miss of one."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WORDS, HEADS = 7, 2


def places(x):
    return torch.arange(x.shape[1])


def past(x, ahead=0):
    return places(x) <= places(x)[:, None] + ahead


def heads(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


def keys(mask):
    return mask[:, None, None] != 0


def zeroed(x, mask):
    return x * mask[..., None]


def filled(x, mask, number):
    return x.masked_fill(mask[..., None] == 0, number)


def count(mask):
    return mask.sum(1, keepdim=True).clamp(min=1)


def at(x, index):
    return x[torch.arange(len(x)), index]


def documents(mask):
    numbers = (mask == 0).cumsum(1)
    return (numbers[:, None] == numbers[..., None])[:, None]


SIGHTS = (
    lambda mask: keys(mask),
    lambda mask: keys(mask) & past(mask),
    lambda mask: keys(mask) & past(mask) & ~past(mask, -2),
    lambda mask: keys(mask) & past(mask, 1) & ~past(mask, -2),
    lambda mask: keys(mask) & past(mask, -1),
    lambda mask: keys(mask) & past(mask).T,
    lambda mask: keys(mask) & keys(mask).mT,
    lambda mask: keys(mask) & documents(mask),
    lambda mask: keys(mask) & (past(mask) | (places(mask) < 2)),
    lambda mask: keys(mask) | (places(mask) == places(mask)[:, None]),
    lambda mask: keys(mask) | (places(mask) == 0),
    lambda mask: keys(mask) == keys(mask).mT,
    lambda mask: past(mask)[None, None],
)
HIDINGS = (
    lambda scores, seen: scores.masked_fill(~seen, -1e9),
    lambda scores, seen: scores.where(seen, -1e30),
    lambda scores, seen: scores + (1 - seen.double()) * -1e30,
    lambda scores, seen: scores + torch.where(seen, 0, torch.finfo(torch.float32).min).double(),
    lambda scores, seen: scores * seen + ~seen * -1e9,
)
BIASES = (
    *[lambda m, x: 0] * 5,
    lambda m, x: -(places(x) - places(x)[:, None]).abs() * m.slopes[:, None, None],
    lambda m, x: m.places[(places(x) - places(x)[:, None]).abs(), 0],
    lambda m, x: m.future[: x.shape[1], : x.shape[1]],
    lambda m, x: 1 - (~past(x, -1) * 90.0).double().exp(),
    lambda m, x: -((~past(x) * 900.0).double() ** 12),
)


def attend(m, rng, x, source, mask):
    q, k, v = heads(m.layers[0](x)), heads(source), heads(m.layers[1](source))
    seen, kind = (rng.choice(SIGHTS[:2] * 3 + SIGHTS) if x is source else keys)(mask), rng.randrange(5)
    bias, hide = rng.choice(BIASES)(m, x) if x is source else 0, rng.choice(HIDINGS)
    if kind < 2:
        mixed = F.scaled_dot_product_attention(q, k, v, seen)
    elif kind == 2:
        mixed = F.scaled_dot_product_attention(q, k, v, hide(q.new_zeros(seen.shape), seen) + bias)
    else:
        scores = q @ k.mT
        mixed = hide((scores if kind == 3 else scores.sin()) + bias, seen).softmax(-1) @ v
    return x * rng.choice((0, 1, 1)) + mixed.transpose(1, 2).flatten(2)


def routed(m, x):
    weights, chosen = m.layers[2](x).softmax(-1).topk(2)
    return x * torch.zeros_like(x).scatter(2, chosen, weights)


def convolved(m, x, padding):
    return F.conv1d(x.mT, m.filters, padding=padding)


LAYERS = (
    lambda m, x, mask: m.layers[2](x).tanh(),
    lambda m, x, mask: zeroed(x, mask),
    lambda m, x, mask: filled(x, mask, 0.5),
    lambda m, x, mask: F.layer_norm(x, x.shape[2:], m.places[0], m.places[1]),
    lambda m, x, mask: F.normalize(x + m.places[0], dim=-1),
    lambda m, x, mask: (x.abs() + 0.1) ** m.places[0].sigmoid(),
    lambda m, x, mask: F.group_norm(x.flatten(0, 1), 1, m.places[0]).view_as(x),
    lambda m, x, mask: F.group_norm(zeroed(x, mask).mT, 2).mT,
    lambda m, x, mask: F.batch_norm(zeroed(x, mask).flatten(0, 1), None, None, training=True).view_as(x),
    lambda m, x, mask: x + m.places[: x.shape[1]],
    lambda m, x, mask: x + m.places[(mask.cumsum(1) - 1).clamp(min=0)],
    lambda m, x, mask: x + F.embedding(mask.cumsum(1) * mask, m.places, scale_grad_by_freq=True),
    lambda m, x, mask: x + F.embedding(mask, m.places),
    lambda m, x, mask: x * (places(x) / count(mask))[..., None],
    lambda m, x, mask: x * x[:, :1],
    lambda m, x, mask: x * x[:, 0, None],
    lambda m, x, mask: x - (zeroed(x, mask).sum(1) / count(mask))[:, None],
    lambda m, x, mask: x - zeroed(x, mask).sum((0, 1)) / mask.sum(),
    lambda m, x, mask: x + zeroed(x, mask).roll(1, 1),
    lambda m, x, mask: x + zeroed(x, mask).flip(1),
    lambda m, x, mask: x + F.pad(x, (0, 0, 1, 0))[:, :-1],
    lambda m, x, mask: x + F.pad(zeroed(x, mask)[:, 1:], (0, 0, 0, 1)),
    lambda m, x, mask: torch.cat([m.places[:1].expand(len(x), 1, -1), x[:, 1:]], 1),
    lambda m, x, mask: zeroed(x, mask).cumsum(1).sin(),
    lambda m, x, mask: convolved(m, zeroed(x, mask), 1).mT,
    lambda m, x, mask: convolved(m, x, 2)[..., : x.shape[1]].mT,
    lambda m, x, mask: F.avg_pool1d(zeroed(x, mask).mT, 3, 1, 1).mT,
    lambda m, x, mask: x @ (zeroed(x, mask).mT @ x).tanh(),
    lambda m, x, mask: (x @ zeroed(x, mask).mT).tanh() @ x,
    lambda m, x, mask: filled(x @ x.mT, mask, -1e9).softmax(1).mT @ x,
    lambda m, x, mask: x * filled(x, mask, -1e9).softmax(1),
    lambda m, x, mask: sum(torch.cat([x, x.cos()], 1).sin().chunk(2, 1)),
    lambda m, x, mask: sum(torch.cat([x, x.cos()]).sin().chunk(2)),
    lambda m, x, mask: m.layers[2](x.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(x))).transpose(0, 1),
    lambda m, x, mask: x + x.mT.reshape(x.shape),
    lambda m, x, mask: routed(m, x),
)


def contrasted(x):
    return F.cross_entropy(x @ x.cos().T, torch.arange(len(x)))


def entropy(m, x, labels, **settings):
    return F.cross_entropy(m.head(x).flatten(0, 1), labels.flatten(), **settings)


def likelihoods(m, x, labels):
    return m.head(x).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)


def balance(gates, mask):
    chosen = F.one_hot(gates.argmax(-1), gates.shape[2])
    return (zeroed(chosen, mask).sum((0, 1)) * zeroed(gates, mask).sum((0, 1))).sum() / mask.sum()


ENDS = (
    lambda m, x, mask, y: x,
    lambda m, x, mask, y: zeroed(x, mask),
    lambda m, x, mask, y: zeroed(x, mask).mT.flatten(1),
    lambda m, x, mask, y: zeroed(x, mask).transpose(0, 1).flatten(),
    lambda m, x, mask, y: convolved(m, x, 1),
    lambda m, x, mask, y: x[:, 0],
    lambda m, x, mask, y: x[:, -1],
    lambda m, x, mask, y: x[:, :2],
    lambda m, x, mask, y: at(x, mask.sum(1) - 1),
    lambda m, x, mask, y: at(x, (places(x) * (mask != 0)).argmax(1)),
    lambda m, x, mask, y: at(x, mask.argmax(1)),
    lambda m, x, mask, y: at(x, mask.argmin(1) - 1),
    lambda m, x, mask, y: zeroed(x, mask).sum(1) / count(mask),
    lambda m, x, mask, y: zeroed(x, mask).mean(1),
    lambda m, x, mask, y: zeroed(x, mask).std(1),
    lambda m, x, mask, y: zeroed(x, mask).norm(dim=1),
    lambda m, x, mask, y: zeroed(x, mask).amax(1),
    lambda m, x, mask, y: filled(x, mask, -9).max(1).values,
    lambda m, x, mask, y: filled(x, mask, -9).logsumexp(1),
    lambda m, x, mask, y: zeroed(x, mask * (places(x) + 1)).sum(1),
    lambda m, x, mask, y: mask[:, None].double() @ x,
    lambda m, x, mask, y: (x * filled(x[..., :1], mask, -1e9).softmax(1)).sum(1),
    lambda m, x, mask, y: x[..., 0].masked_fill(mask == 0, -1e9).softmax(-1)[:, None] @ x,
    lambda m, x, mask, y: x[..., 0].masked_fill(mask == 0, -1e9).log_softmax(-1)[:, 0],
    lambda m, x, mask, y: contrasted(x[:, 0]),
    lambda m, x, mask, y: entropy(m, x, y),
    lambda m, x, mask, y: entropy(m, x, y, label_smoothing=0.2),
    lambda m, x, mask, y: entropy(m, x, y, weight=m.slopes.repeat(WORDS)[:WORDS], label_smoothing=0.1),
    lambda m, x, mask, y: entropy(m, x, y, reduction="none").mean(),
    lambda m, x, mask, y: entropy(m, x, y, reduction="none").view_as(y) * places(x),
    lambda m, x, mask, y: entropy(m, x, y.clamp(min=0)),
    lambda m, x, mask, y: entropy(m, x, y.clamp(min=0), ignore_index=0),
    lambda m, x, mask, y: entropy(m, x[:, :-1], y[:, 1:]),
    lambda m, x, mask, y: entropy(m, x, F.pad(y, (0, 1), value=-100)[:, 1:], reduction="sum") / y.numel(),
    lambda m, x, mask, y: F.cross_entropy(m.head(x).mT, y),
    lambda m, x, mask, y: F.nll_loss(m.head(x).log_softmax(-1).mT, y),
    lambda m, x, mask, y: F.logsigmoid(likelihoods(m, x, y).sum(1).diff()),
    lambda m, x, mask, y: F.kl_div(x.log_softmax(-1), zeroed(x.detach().cos().abs(), mask), reduction="batchmean"),
    lambda m, x, mask, y: F.binary_cross_entropy_with_logits(x[..., 0], (y > 2).double(), weight=mask.double()),
    lambda m, x, mask, y: F.mse_loss(zeroed(x, mask), zeroed(x.cos(), mask), reduction="sum"),
    lambda m, x, mask, y: F.cosine_similarity(x, m.places[0], -1) * mask,
    lambda m, x, mask, y: x.new_zeros(WORDS, x.shape[2]).index_add(0, y.clamp(min=0).flatten(), x.flatten(0, 1)),
    lambda m, x, mask, y: x.new_zeros(len(x), WORDS).scatter_add(1, y.clamp(min=0), x[..., 0] * mask),
    lambda m, x, mask, y: x.new_zeros(len(x), WORDS).scatter_reduce(1, y.clamp(min=0), x[..., 0] * mask, "mean"),
    lambda m, x, mask, y: balance(x.softmax(-1), mask),
)


class Program(nn.Module):
    """An encoder of a source, which a second sequence may attend to, and one or two results."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, width = seed, random.Random(seed).choice((4, 6))
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.places, self.filters = nn.Parameter(torch.randn(16, width)), nn.Parameter(torch.randn(width, width, 3) / 4)
        self.slopes, self.future = nn.Buffer(torch.rand(HEADS)), nn.Buffer(torch.full((16, 16), -1e30).triu(1))
        self.double()

    def forward(self, input_ids, attention_mask, labels, decoder_input_ids, decoder_attention_mask):
        rng = random.Random(self.seed)
        x, mask = self.embed(input_ids), attention_mask
        if rng.random() < 0.3:
            source = self.embed(decoder_input_ids)
            x = attend(self, rng, x, self._layers(rng, source, decoder_attention_mask), decoder_attention_mask)
        x = self._layers(rng, x, mask)
        return [rng.choice(ENDS)(self, x, mask, labels) for _ in range(rng.choice((1, 1, 2)))]

    def _layers(self, rng, x, mask):
        for layer in rng.sample([None, *rng.sample(LAYERS, 2)], 3)[rng.randrange(2) :]:
            x = layer(self, x, mask) if layer else attend(self, rng, x, x, mask)
        return x


def random_mask(rng, rows, length):
    """Rows end early. In some batches they also start late, have holes, or are empty."""
    is_wild, mask = rng.random() < 0.5, torch.zeros(rows, length, dtype=torch.int64)
    for number, row in enumerate(mask):
        row[rng.choice((0, 1, 2)) * is_wild : rng.randint(0 if is_wild else 1, length) if number else length - 1] = 1
        row[rng.randrange(1, length)] *= not is_wild
    return mask


def random_batch(seed, rows=None):
    """Its sizes often equal each other and the model's."""
    rng = random.Random(-seed)
    rows = rows or rng.choice((1, 3, 4, 6))
    mask, other = (random_mask(rng, rows, rng.choice((4, 6, 7))) for _ in range(2))
    ids, others = (torch.tensor([[rng.randrange(WORDS) for _ in row] for row in each]) for each in (mask, other))
    labels = ids.masked_fill(mask.roll(rng.choice((0, 0, 1)), 1) == 0, -100)
    names = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")
    return dict(zip(names, (ids, mask, labels, others, other), strict=True))

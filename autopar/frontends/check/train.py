"""The training loop that both sides run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.base.errors import OptionError
from autopar.frontends import api
from autopar.frontends.check.differences import Comparator, Key, MismatchError, StepTensors, distance, is_inexact
from autopar.frontends.check.values import map_tensors, named_tensors, own_inputs, row_picker
from autopar.job.mesh import init_mesh
from autopar.plan.options import Options, parse_options
from autopar.state.tensors.interface import to_global

if TYPE_CHECKING:
    from autopar.plan import Plan

BuildModel: TypeAlias = Callable[[], tuple[nn.Module, Callable[[int], Any]]]
"""Returns a new module, and ``batch(step)``: its whole inputs as a tuple or a dict. Torch is seeded before both."""
MakeOptimizer: TypeAlias = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

_TWINS = 3


@dataclass(frozen=True)
class CheckResult:
    plan: Plan
    """The latest plan, of the whole model."""
    plans: tuple[Plan, ...]
    losses: tuple[float, ...]
    reference_losses: tuple[float, ...]
    worst_error: float
    worst_name: str
    module: Any = None
    """The trained ``ParallelModule``; ``None`` outside its rank."""


def check_here(
    build: BuildModel,
    mesh: DeviceMesh | Sequence[int],
    *,
    steps: int = 4,
    lr: float = 0.05,
    optimizer: MakeOptimizer | None = None,
    tolerance: float = 2e-4,
    seed: int = 0,
    on_step: Callable[[int, float, float], None] | None = None,
    **options: Any,
) -> CheckResult:
    """Train ``autopar.compile(module, mesh, **options)`` beside the plain module. Call it on every rank of a job.

    After each step of SGD (or of ``optimizer(parameters)``) it compares outputs, gradients, weights and buffers, and
    calls ``on_step(step, loss, one process's loss)``. A difference on any rank raises ``MismatchError`` on all.
    The loss is the output named ``loss``, or a leading scalar, or else a fixed random projection of all outputs.
    """
    mesh = mesh if isinstance(mesh, DeviceMesh) else init_mesh(mesh)
    parsed = parse_options(options)
    make_optimizer = optimizer or functools.partial(torch.optim.SGD, lr=lr)
    new_run = functools.partial(_TrainingRun, build, make_optimizer, seed, mesh.device_type, parsed.outputs)
    reference, parallel = new_run(), new_run(lambda module: api.compile(module, mesh, **options))
    comparator = Comparator(tolerance, functools.cache(lambda: _rounding_noise(new_run, steps)))
    losses = []
    for step in range(steps):
        expected_loss, expected = reference.train(step)
        if not math.isfinite(expected_loss):
            raise OptionError(
                f"The loss is {expected_loss} at step {step + 1} in one process. Lower the learning rate."
            )
        if parsed.batch == "local":
            loss, actual = _train_on_own_rows(parallel, step, mesh, reference.module, expected, parsed)
        else:
            loss, actual = parallel.train(step)
        found = _gather(comparator.first_difference(actual, expected))
        if differences := [(*difference, rank) for rank, difference in enumerate(found) if difference]:
            _, sentence, rank = min(differences, key=lambda difference: difference[0])
            hint = " The model draws random numbers, which differ by design: turn them off." * reference.drew_random
            raise MismatchError(f"At step {step + 1} on rank {rank} of mesh {tuple(mesh.shape)}, {sentence}.{hint}")
        losses.append((loss, expected_loss))
        if on_step:
            on_step(step, loss, expected_loss)
    ours, theirs = tuple(loss for loss, _ in losses), tuple(loss for _, loss in losses)
    module: Any = parallel.module
    worst = comparator.worst_error, comparator.worst_name
    return CheckResult(module.plan, tuple(module.plans), ours, theirs, *worst, module)


def without_dropout(module: nn.Module) -> nn.Module:
    """Set every dropout rate in ``module`` to zero, in place: ``nn.Dropout`` and attributes named like one."""
    dropouts = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
    for child in module.modules():
        if isinstance(child, dropouts):
            child.p = 0.0
        for name, value in list(vars(child).items()):
            if isinstance(value, float) and is_dropout_rate(name):
                setattr(child, name, 0.0)
    return module


def is_dropout_rate(name: str) -> bool:
    return any(word in name for word in ("dropout", "pdrop", "layerdrop", "drop_prob", "drop_path", "jitter_noise"))


class _TrainingRun:
    """A module with its optimizer and its data."""

    def __init__(
        self,
        build: BuildModel,
        make_optimizer: MakeOptimizer,
        seed: int,
        device: str,
        outputs: Sequence[str] | None,
        wrap: Callable[[nn.Module], nn.Module] = lambda module: module,
    ) -> None:
        torch.manual_seed(seed)
        module, self._batch = build()
        self.module = wrap(module.to(device))
        self.drew_random = False
        self._optimizer = make_optimizer(self.module.parameters())
        self._seed, self._device = seed, device
        self._wanted = outputs or ()

    def inputs(self, step: int) -> Any:
        torch.manual_seed(self._seed + 1 + step)
        return map_tensors(lambda tensor: tensor.to(self._device, copy=True), self._batch(step))

    def call(self, inputs: Any) -> dict[str, Tensor]:
        args, kwargs = api.as_arguments(inputs)
        self._optimizer.zero_grad()
        state = torch.get_rng_state()
        outputs = dict(named_tensors(self.module(*args, **kwargs)))
        self.drew_random |= not torch.equal(state, torch.get_rng_state())
        wanted = {n: t for n, t in outputs.items() if n.partition(".")[0] in self._wanted}
        return wanted or outputs

    def train(self, step: int, scale: float = 1.0) -> tuple[float, StepTensors]:
        outputs = self.call(self.inputs(step))
        loss = _loss(outputs, _loss_weights(outputs))
        return float(loss.detach()), self.finish(outputs, loss, scale)

    def finish(self, outputs: Mapping[str, Tensor], loss: Tensor, scale: float = 1.0) -> StepTensors:
        """Run backward and the optimizer. Gradients are listed last layer first, the order in which errors spread."""
        (loss * scale).backward()
        parameters = list(self.module.named_parameters())
        for gradient in (parameter.grad for _, parameter in parameters if parameter.grad is not None and scale != 1):
            gradient /= scale
        found: StepTensors = {("output", name): _whole(tensor) for name, tensor in outputs.items()}
        found |= {("gradient", name): _whole(parameter.grad) for name, parameter in reversed(parameters)}
        self._optimizer.step()
        found |= {("weight", name): _whole(parameter) for name, parameter in parameters}
        return found | {("buffer", name): _whole(buffer) for name, buffer in self.module.named_buffers()}


def _train_on_own_rows(
    run: _TrainingRun, step: int, mesh: DeviceMesh, plain: nn.Module, expected: StepTensors, options: Options
) -> tuple[float, StepTensors]:
    """One step with ``batch="local"``. Cuts the per-row outputs in ``expected`` down to this rank's rows."""
    rank, ranks = mesh.mesh.flatten().tolist().index(dist.get_rank()), mesh.size()
    inputs, rows = own_inputs(plain, run.inputs(step), rank, ranks, options.batch_dims)
    outputs = run.call(inputs)
    whole = {name: tensor for (kind, name), tensor in expected.items() if kind == "output" and tensor is not None}
    weights = _loss_weights(whole)
    shortened = [name for name in whole if name in outputs and outputs[name].shape != whole[name].shape]
    for name in {name for names in _gather(shortened) for name in names}:
        pick = row_picker(outputs[name].detach().cpu(), whole[name], rows)
        expected["output", name] = pick(whole[name])
        if name in weights:
            # The gradient is the mean over ranks, and each rank sees only its own terms of the sum.
            weights[name] = pick(weights[name]) * ranks
    loss = _loss(outputs, weights)
    return sum(_gather(float(loss.detach()))) / ranks, run.finish(outputs, loss)


def _loss_weights(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    floating = {name: tensor for name, tensor in outputs.items() if tensor.is_floating_point()}
    for name in ("loss", *list(floating)[:1]):
        if name in floating and floating[name].ndim == 0:
            return {name: torch.ones(())}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(t.shape, generator=generator) / max(t.numel(), 1) for name, t in floating.items()}


def _loss(outputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Tensor:
    # An output that is missing or has the wrong shape is reported by the comparison.
    usable = [(t, weights[name]) for name, t in outputs.items() if name in weights]
    terms = [(t * weight.to(t.device)).sum() if t.shape == weight.shape else t.sum() for t, weight in usable]
    if not any(term.requires_grad for term in terms):
        raise OptionError("No output of the model depends on a trainable parameter, so there is nothing to train.")
    return functools.reduce(torch.add, terms)


def _rounding_noise(new_run: Callable[[], _TrainingRun], steps: int) -> dict[Key, float]:
    """How far each of one process's tensors moves, at most, when its weights move by a rounding error.

    The losses are scaled too. A small term between two that cancel is otherwise rounded the same way every time.
    """
    noise: dict[Key, float] = {}
    with torch.random.fork_rng(devices=[]):
        twins = [new_run() for _ in range(_TWINS)]
        generator = torch.Generator().manual_seed(0)
        for parameter in (p for twin in twins for p in twin.module.parameters() if p.is_floating_point()):
            jitter = torch.randn(parameter.shape, generator=generator).to(parameter)
            parameter.detach().mul_(1 + jitter * torch.finfo(parameter.dtype).eps)
        for step in range(steps):
            first = twins[0].train(step)[1]
            for number, twin in enumerate(twins[1:], 1):
                for key, tensor in twin.train(step, 1.3**number)[1].items():
                    other = first.get(key)
                    if tensor is not None and other is not None and tensor.shape == other.shape and is_inexact(tensor):
                        noise[key] = max(noise.get(key, 0.0), distance(tensor, other))
    return noise


def _whole(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor.detach()
    tensor = to_global(tensor) if isinstance(tensor, DTensor) else tensor
    return tensor.to_dense().to("cpu", copy=True)


def _gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

"""Running a module's Python, where that cannot be traced: on whole tensors on every rank, or on each rank's own."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat import autograd, calls
from autopar.base.compat.tensors import version_of
from autopar.base.errors import InfeasibleError, OptionError
from autopar.ir import tree
from autopar.job.comm import agreement
from autopar.job.generators import one_random_stream
from autopar.runtime.batch import distributed
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.rows import Rows, trim
from autopar.runtime.call import CallKind, Invocation
from autopar.runtime.context import ModelContext, ModelPart
from autopar.runtime.fallback import frames, gathered
from autopar.runtime.fallback.collectives import meet_before_collectives
from autopar.runtime.fallback.escaped import OwnRows, escape
from autopar.runtime.fallback.local import LocalGatherer, ShardServer
from autopar.runtime.fallback.memory import MemoryMeter
from autopar.runtime.fallback.tracking import RowPlace, RowTracker
from autopar.state.parameters.adoption import synchronised_buffers

_KEEPING = ("ddp", "zero1", "zero2")
"""The strategies that keep a weight whole from forward to backward."""


class Fallback:
    """Runs the Python of one model's modules."""

    def __init__(self, context: ModelContext) -> None:
        self.context = context
        self.gatherers = gathered.Gatherers(
            context.model, gathered.Gatherer(context.comm, context.number, context.options)
        )
        self.server = ShardServer(context, self.gatherers)
        self.generation_bytes = 0
        """The room for whole weights that the ranks found when they last generated together."""
        self.start_generating: Callable[[], None] | None = None
        """Set while a ``generate`` method has not yet shown that it takes no gradients."""
        self._releases = context.options.shard_param_frac != 0 and context.options.strategy not in _KEEPING
        self._trials: dict[Any, Any] = {}
        self._peaks: weakref.WeakKeyDictionary[CallKind, int] = weakref.WeakKeyDictionary()
        if context.options.batch == "local":
            meet_before_collectives(context.comm)

    def has_all_weights(self, frame: frames.Frame) -> bool:
        """Whether the frame runs this model's Python, with every parameter whole already."""
        is_own = isinstance(frame, gathered.Scope) and frame.gatherer.number == self.context.number
        return is_own and frame.gatherer.is_complete  # type: ignore[attr-defined]

    def run_nested(
        self, gatherer: gathered.Gatherer, part: ModelPart, method: str | None, args: Any, kwargs: Any
    ) -> Any:
        """A call by Python that is running already."""
        if not part.name and not gatherer.is_local:
            self.gatherers.prepare()
        return self._run(gathered.Scope(gatherer, releases=self._releases), part, method, (args, kwargs), ())

    def run_whole(self, part: ModelPart, call: Invocation[CallKind], batch: Batch | None) -> Any:
        """Every rank computes all of it, and the children are compiled."""
        context, comm = self.context, self.context.comm
        self.gatherers.prepare()
        leaves, dims = batch.inputs(call.leaves) if batch else list(call.leaves), batch.spec.dims if batch else {}
        rows = batch.rows(comm.shape) if batch else Rows(comm, (), comm.shape)
        leaves = _on_device(context, _joined(rows, leaves) if batch else leaves)
        tracker = RowTracker(sum(rows.given), {leaves[i]: dim for i, dim in dims.items()}, self._trials)
        watching = distributed.watching(_refuse_collective, with_questions=False)
        with one_random_stream(comm), watching if batch and comm.size > 1 else nullcontext():
            result, meter = self._run_outermost(self.gatherers.in_step, part, call, leaves, tracker if batch else None)
        self._check_budget(part, meter, is_alone=False)
        if batch is None:
            return result
        own = batch.unpadded_shapes(call.leaves)
        lengths = {n: m for pair in zip(batch.shapes, own, strict=True) for n, m in zip(*pair, strict=True) if n != m}
        outputs, structure = tree.flatten(result)
        delivered = {id(y): _deliver(context, rows, lengths, tracker.place_of(y), y) for y in dict.fromkeys(outputs)}
        result = tree.unflatten(structure, [delivered[id(y)] for y in outputs])
        given = {id(leaf) for leaf in call.leaves}
        del outputs, leaves
        for x, place in tracker.survivors():
            if type(x) is Tensor and id(x) not in given and (place or x.grad_fn):
                escape(x, functools.partial(_deliver, context, rows, lengths, place))
        return result

    def run_local(self, part: ModelPart, call: Invocation[CallKind], rows: int | None) -> Any:
        """Each rank computes its own ``rows``, which are ``None`` if it makes the call alone.

        A child is compiled if all ranks call it together, and it keeps rows apart.
        """
        self.server.prepare()
        gatherer = LocalGatherer(self.context, self.server, is_alone=rows is None, rows=rows)
        if part.name and not autograd.in_backward():
            self.context.child_calls[part.name] = gatherer.compiled_calls
        with self.locally(part, gatherer):
            leaves = gatherer.enter(_on_device(self.context, call.leaves))
            result, meter = self._run_outermost(gatherer, part, call, leaves, None)
        self._check_budget(part, meter, is_alone=gatherer.is_alone)
        outputs, structure = tree.flatten(result)
        distinct = list(dict.fromkeys(outputs))
        left = dict(zip(distinct, gatherer.leave(distinct), strict=True))
        return tree.unflatten(structure, [left[y] for y in outputs]) if torch.is_grad_enabled() else result

    @contextmanager
    def locally(self, part: ModelPart, gatherer: LocalGatherer) -> Iterator[None]:
        """In here ranks go their own ways. Afterwards they have the first one's buffers, as under DDP."""
        context, stopped = self.context, None
        buffers = [(x, version_of(x)) for x in synchronised_buffers(context.model) if not x.is_inference()]
        try:
            with _on_all_ranks(context):
                if gatherer.is_alone and torch.is_grad_enabled():
                    self.server.require_sharded()
                yield
        except autograd.StopRecomputation as error:
            stopped = error
        if context.shares_buffers and any(version_of(buffer) != version for buffer, version in buffers):
            self.server.take_first_buffers()
        if not gatherer.is_alone:
            agreement.require_equal(context.comm, {"step": f"returning from {part.title}"})
        if stopped:
            raise stopped

    def _run_outermost(
        self,
        gatherer: gathered.Gatherer,
        part: ModelPart,
        call: Invocation[CallKind],
        leaves: Sequence[Tensor],
        tracker: RowTracker | None,
    ) -> tuple[Any, MemoryMeter | None]:
        context, options, meter = self.context, call.kind.key.options, None
        if context.options.memory is not None:
            with frames.RUNTIME:
                room_bytes = context.options.memory - context.state_bytes(context.model.parameters())
            meter = MemoryMeter(context, room_bytes, self._peaks.get(call.kind, 0), gathered.checkpoint_hook)
            meter.note(leaves)
        scope = gathered.Scope(gatherer, releases=self._releases, is_outermost=True)
        scope.tracker, scope.meter = tracker or scope.tracker, meter or scope.meter
        with tree.substituted((call.args, call.kwargs), leaves) as arguments, autocast(context):
            result = self._run(scope, part, options.method, arguments, [mode for mode in (meter, tracker) if mode])
        if meter:
            self._peaks[call.kind] = meter.peak_bytes
        return result if options.outputs is None else tree.select(result, options.outputs), meter

    def _run(
        self,
        scope: gathered.Scope,
        part: ModelPart,
        method: str | None,
        arguments: tuple[Any, Any],
        observers: Sequence[frames.Observer],
    ) -> Any:
        context, gatherer = self.context, scope.gatherer
        function = getattr(part.module, method or ("__call__" if part.has_own_call else calls.WITH_HOOKS))
        with nullcontext() if gatherer.is_local else _on_all_ranks(context):
            with scope.running(part.module), ExitStack() as stack:
                for observer in observers:
                    stack.enter_context(observer)
                result = function(*arguments[0], **arguments[1])
            if not gatherer.fixed:
                scope.write_back()
        if not gatherer.is_local:
            agreement.require_equal(context.comm, {"step": f"returning from {part.title}"})
        return result

    def _check_budget(self, part: ModelPart, meter: MemoryMeter | None, *, is_alone: bool) -> None:
        if meter is None:
            return
        comm, budget = self.context.comm, self.context.options.memory or 0
        own = [budget - meter.room_bytes + meter.peak_bytes, meter.peak_bytes]
        needed_bytes, python_bytes = own if is_alone else agreement.meet(comm, {"step": "checking the budget"}, *own)[1]
        if needed_bytes > budget:
            error = InfeasibleError(
                f"{part.title} runs as Python, which keeps up to {python_bytes:,} bytes of activations, whole "
                f"weights and their gradients. With the model's state that is {needed_bytes:,}, but `memory` is "
                f"{budget:,}. Raise `memory`, pass fewer rows, or wrap the Python's blocks in torch.utils.checkpoint.",
                needed_bytes,
            )
            raise agreement.fail(comm, error)
        meter.make_room()


def _joined(rows: Rows, leaves: Sequence[Tensor]) -> list[Tensor]:
    """All ranks' rows. A tensor that every rank passes twice stays one."""
    first: dict[Any, int] = {}
    splits = list(map(rows.of_input, range(len(leaves))))
    ties = [first.setdefault((id(leaves[i]), by and by[1]), i) for i, by in enumerate(splits)]
    if not agreement.are_equal(rows.comm, {"step": "joining the inputs"}, agreement.digest(ties)):
        ties = list(range(len(leaves)))
    joined = {i: by[0].joined(leaves[i], by[1]) if (by := splits[i]) else leaves[i] for i in dict.fromkeys(ties)}
    return [joined[index] for index in ties]


def _refuse_collective(name: str) -> None:
    raise OptionError(
        f"Forward calls torch.distributed's {name} in Python that runs on all ranks' rows, so it would count each row "
        'once for every rank. Pass fallback="local", under which each rank runs its own rows, as under DDP.'
    )


def _deliver(context: ModelContext, rows: Rows, lengths: dict[int, int], place: RowPlace | None, x: Tensor) -> Tensor:
    """``lengths`` maps each padded size to this rank's own."""
    if place and place.is_guess:
        context.warn_once(
            "guessed rows",
            f"A tensor of shape {tuple(x.shape)} leaves Python that ran on all ranks' rows. Dimension {place.dim} is "
            "as long as the batch, so it is cut to each rank's rows, but it was not computed from them in a way that "
            'can be followed. With fallback="local" nothing is guessed.',
        )
    y = OwnRows.apply(x, rows, place)
    if not (place and lengths):
        return y
    shape, padded = list(x.shape), [dim for dim, size in enumerate(x.shape) if size in lengths and dim != place.dim]
    if len(padded) > 1:
        context.warn_once(
            "guessed lengths",
            f"Several sizes of an output of shape {tuple(x.shape)} equal a padded length. Only the first is cut to the "
            'rank\'s own. With fallback="local" nothing is guessed.',
        )
    for dim in padded[:1]:
        shape[dim] = lengths[shape[dim]]
    per_row = place.outer * place.inner
    shape[place.dim] = sum(rows.given) * (per_row if padded or per_row == 1 else lengths.get(per_row, per_row))
    return trim(y, shape, place[:3], sum(rows.given))


def _on_device(context: ModelContext, leaves: Sequence[Tensor]) -> list[Tensor]:
    precision = None if context.options.follows_autocast else context.options.precision
    moved = {x: x.to(context.comm.device, precision if x.is_floating_point() else None) for x in dict.fromkeys(leaves)}
    return [moved[x] for x in leaves]


def autocast(context: ModelContext) -> AbstractContextManager[Any]:
    precision = context.options.precision
    return torch.autocast(context.comm.device.type, precision, cache_enabled=False) if precision else nullcontext()


@contextmanager
def _on_all_ranks(context: ModelContext) -> Iterator[None]:
    """An error in here reaches the other ranks at their next meeting."""
    try:
        yield
    except autograd.StopRecomputation:
        raise
    except Exception as error:
        shared = agreement.fail(context.comm, error)
        if shared is error:
            raise
        raise shared from error

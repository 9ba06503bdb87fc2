"""``Dispatcher``: a module's calls, each served by a compilation or, failing that, by its Python."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import autograd
from autopar.base.errors import AutoparError, OptionError, RankMismatchError
from autopar.base.tensors import autocast_dtype
from autopar.ir import tree
from autopar.job.comm import agreement
from autopar.job.comm.turns import TurnKind
from autopar.runtime.batch.join import Batch, Batcher, NoProof
from autopar.runtime.call import CallKey, CallOptions, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch import siblings
from autopar.runtime.dispatch.cache import CacheEntry, RunAsPython
from autopar.runtime.dispatch.padding import PaddingCheck
from autopar.runtime.dispatch.selection import Selection, Selector
from autopar.runtime.execute import chain
from autopar.runtime.execute.execution import CallState
from autopar.runtime.fallback import escaped, frames, gathered
from autopar.runtime.fallback.eager import Fallback
from autopar.runtime.fallback.local import LocalGatherer
from autopar.state.parameters import masters

_ATTEMPTS = 4
"""How often ranks try to make one batch of their own calls of a child, if they never succeed."""
_MAX_CHECKPOINTS = 256


class _Route(NamedTuple):
    """What the ranks have settled about one call."""

    call: Invocation[CacheEntry]
    """As all ranks make it."""
    batch: Batch | None
    """Their rows, unless each passes whole tensors or they make no batch."""
    target: Selection | RunAsPython


class Dispatcher:
    """Takes the calls of one module."""

    def __init__(self, part: ModelPart, fallback: Fallback) -> None:
        self.part, self.context, self.fallback = part, part.context, fallback
        self._selector, self._batcher, self._padding = Selector(part), Batcher(part), PaddingCheck(part)
        self._has_batched, self._failed_batches = False, 0
        self._checkpoints_alone: deque[bool] = deque(maxlen=_MAX_CHECKPOINTS)
        """For each outermost call that a checkpoint may repeat, whether this rank made it alone."""

    def is_nested(self) -> bool:
        """Whether the caller is Python that autopar runs, perhaps again, for a checkpoint in backward."""
        return self._calling_gatherer() is not None

    def _calling_gatherer(self) -> gathered.Gatherer | None:
        gatherers = self.fallback.gatherers
        is_plain = frames.current() is frames.SCRIPT and not gatherers.checkpointed
        return None if is_plain else gatherers.gatherer_for(self.part.module)

    @torch.compiler.disable
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], method: str | None = None) -> Any:
        if self.fallback.start_generating and not torch.is_grad_enabled():
            self.fallback.start_generating()
        if gatherer := self._calling_gatherer():
            return self._call_nested(gatherer, method, args, kwargs)
        if autograd.in_transform():
            raise AutoparError(
                "Forward-mode AD and the transforms of torch.func, such as jvp, grad and vmap, cannot see through "
                "a compiled model. Use them inside forward, or take gradients with torch.autograd.grad."
            )
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise AutoparError(
                "A compiled model cannot be traced for TorchScript, ONNX or torch.export. On every rank, call "
                "`state = autopar.full_state_dict(model)`. Load that into a plain model, and export that one."
            )
        run, around = functools.partial(self._call_outermost, method), self.context.around
        return around(run, self.part.module, args, kwargs) if around else run(args, kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile for such a call without making it."""
        call, _, target = self._route(self._read(args, kwargs, self._outermost(None)), is_real=False)
        if isinstance(target, RunAsPython):
            self._note_python(call, target)

    def _call_nested(self, gatherer: gathered.Gatherer, method: str | None, args: Any, kwargs: Any) -> Any:
        options = CallOptions(
            method, is_nested=True, is_whole=not gatherer.is_local, keeps_rows_apart=gatherer.is_local
        )
        # torch's encoder hands its layers a nested tensor, which has no shape.
        is_plain = not autograd.in_transform() and not any(type(x) is Tensor and x.is_nested for x in args)
        if is_plain and (options.is_whole or self._may_join(gatherer, options, args, kwargs)):
            return self._call(args, kwargs, options, gatherer)
        return self.fallback.run_nested(gatherer, self.part, method, args, kwargs)

    def _may_join(self, gatherer: Any, options: CallOptions, args: Any, kwargs: Any) -> bool:
        """Whether to try to make one batch of the calls that Python makes on each rank's own rows."""
        frame, is_hopeless = frames.current(), not self._has_batched and self._failed_batches >= _ATTEMPTS
        # A checkpoint's two runs must do the same, and ranks may come to the second at different times.
        runs_once = isinstance(frame, gathered.Scope) and not frame.is_recomputed and not gathered.in_checkpoint()
        if gatherer.rows is None or is_hopeless or not runs_once:
            return False
        return self._batcher.own_rows(self._read(args, kwargs, options)) == gatherer.rows

    def _call_outermost(
        self,
        method: str | None,
        args: Any,
        kwargs: Any,
        *,
        outputs: Sequence[str] | None = None,
        own_losses: bool = False,
    ) -> Any:
        options, meter = self._outermost(method, outputs=outputs, own_losses=own_losses), self.context.meter
        if autograd.in_backward():
            return self._call(args, kwargs, options, None)
        meter.begin_call(is_inference=not (torch.is_grad_enabled() or self.part.module.training))
        try:
            return self._call(args, kwargs, options, None)
        finally:
            meter.end_call()

    def _outermost(
        self, method: str | None, *, outputs: Sequence[str] | None = None, own_losses: bool = False
    ) -> CallOptions:
        options = self.context.options
        kept = tuple(outputs) if outputs else None if self.part.name or method else options.outputs
        return CallOptions(method, outputs=kept, is_whole=options.batch == "global", keeps_rows_apart=own_losses)

    def _call(self, args: Any, kwargs: Any, options: CallOptions, gatherer: gathered.Gatherer | None) -> Any:
        """``gatherer`` serves the calling Python, if the call is nested."""
        caller = frames.current()
        with frames.RUNTIME, caller.calling_child() if isinstance(caller, gathered.Scope) else nullcontext():
            given = self._read(args, kwargs, options)
            self._check(given)
            call, batch, target = route = self._route(given, is_real=True)
            if not options.is_nested:
                self.context.meter.met(call, batch.shapes if batch else None)
                is_alone = isinstance(target, RunAsPython) and target.is_alone
                if not is_alone and (warning := self.context.meter.tell_ranks(self.context.has_run_python)):
                    self.context.warn_once("slow", warning)
            if isinstance(target, Selection):
                target = self._check_identities(target, given, (args, kwargs))
            if isinstance(target, Selection):
                outputs = self._run(call, batch, target, caller, gatherer)
        if isinstance(target, RunAsPython):
            return self._run_python(given, route, target, gatherer)
        with frames.RUNTIME:
            return target.binding.compiled.trace.rebuild(outputs, target.binding.values, call.args, call.kwargs)

    def _check_identities(
        self, selection: Selection, given: Invocation[CacheEntry], passed: tuple[Any, Any]
    ) -> Selection | RunAsPython:
        """Python gets a buffer as the very object that was passed, but a sharded parameter only as a whole copy."""
        compiled = selection.binding.compiled
        if given.kwargs is not passed[1] and compiled.may_recognise(tree.flatten(passed)[0], "parameter"):
            raise OptionError(
                f"{self.part.title} is passed one of its own parameters, and compares tensors by identity. "
                "Read the parameter inside forward, or pass a clone."
            )
        if compiled.may_recognise(given.leaves, "buffer"):
            reason = "It is passed one of its own buffers, and compares tensors by identity."
            return RunAsPython(reason, is_local=not given.kind.key.options.is_whole)
        return selection

    def _read(self, args: Any, kwargs: Any, options: CallOptions) -> Invocation[CacheEntry]:
        has_grad = torch.is_grad_enabled()
        leaves, structure = tree.flatten((args, kwargs))
        if any(type(leaf) is not Tensor for leaf in leaves):
            leaves = [masters.current(leaf) for leaf in leaves]
            plain = [
                x.full_tensor() if isinstance(x, DTensor) else x if options.is_nested else escaped.own_part(x)
                for x in leaves
            ]
            if any(new is not old for new, old in zip(plain, leaves, strict=True)):
                leaves, (args, kwargs) = plain, tree.unflatten(structure, plain)
        key = CallKey(
            structure,
            tuple([(leaf.dtype, leaf.ndim, has_grad and leaf.requires_grad) for leaf in leaves]),
            has_grad,
            autocast_dtype(self.context.comm.device),
            self.part.module.training,
            options,
        )
        return Invocation(self._selector.compilations.entry(key), args, kwargs, leaves)

    def _check(self, call: Invocation[CacheEntry]) -> None:
        try:
            self.context.check_filled()
            if not (call.kind.calls or self.context.around):
                self.context.check_caller()
            for name, leaf in zip(call.kind.names, call.leaves, strict=True):
                if leaf.is_meta:
                    raise OptionError(f"The input {name} is a meta tensor. Only example_inputs can do without values.")
        except AutoparError as error:
            raise agreement.fail(self.context.comm, error) from None

    def _route(self, call: Invocation[CacheEntry], *, is_real: bool) -> _Route:
        options = call.kind.key.options
        if options.is_whole:
            return _Route(call, None, self._selector.select(call, None, is_real=is_real))
        call, batch = self._meet(call, is_real=is_real)
        if batch is None:
            return _Route(call, None, RunAsPython("It is made alone.", warns=False, is_local=True, is_alone=True))
        if not isinstance(batch, RankMismatchError):
            self._has_batched = True
            if objection := self._padding.known_objection(call, batch):
                return _Route(call, None, objection)
            target = self._selector.select(call, batch, is_real=is_real)
            if isinstance(target, Selection) or not self._is_local(call, target):
                binding = target.binding if isinstance(target, Selection) else None
                target = self._padding.objection(call, batch, binding) or target
            return _Route(call, batch, target)
        reason, warns = f"The inputs make no single batch. {batch}", not options.keeps_rows_apart
        why = RunAsPython(reason, warns, is_local=isinstance(batch, NoProof))
        if not self._is_local(call, why):
            raise batch
        self._failed_batches += options.is_nested
        if not options.is_nested:
            self.context.adopt()
        return _Route(call, None, why)

    def _meet(
        self, call: Invocation[CacheEntry], *, is_real: bool
    ) -> tuple[Invocation[CacheEntry], Batch | RankMismatchError | None]:
        """As ``Batcher.meet``. A checkpoint's second run is alone if the first was, so that both compute the same."""
        key, server = call.kind.key, self.fallback.server
        read = functools.partial(self._read, options=key.options)
        if key.options.is_nested:
            return self._batcher.meet(call, read, turn=server.turn_to_call(self.part, TurnKind.CHILD))
        self.context.child_calls.pop(self.part.name, None)
        is_checkpointed = gathered.in_checkpoint()
        turn = server.turn_to_call(self.part, TurnKind.CALL if key.has_grad or is_checkpointed else TurnKind.EVALUATION)
        if autograd.in_backward():
            autograd.after_backward(self.context.rejoin)
            if self._checkpoints_alone:
                if not self._checkpoints_alone.pop():
                    return self._batcher.meet(call, read)
                server.wait(turn)
                return call, None
        call, batch = self._batcher.meet(call, read, turn=turn if is_real else None, is_checkpointed=is_checkpointed)
        self.context.arbiter.is_mid_step |= is_real and turn.need == TurnKind.CALL
        if is_checkpointed and not autograd.in_backward():
            self._checkpoints_alone.append(batch is None)
        return call, batch

    def _run(
        self,
        call: Invocation[CacheEntry],
        batch: Batch | None,
        selection: Selection,
        caller: frames.Frame,
        gatherer: gathered.Gatherer | None,
    ) -> list[Tensor]:
        binding, context, name = selection.binding, self.context, self.part.name
        compiled = binding.compiled
        context.meter.note_run(
            compiled.plan, binding.shapes, compiled.shapes, binding.tokens, is_first=not compiled.has_run
        )
        compiled.has_run = True
        if name:
            context.part_plans[name] = compiled.plan
            context.part_calls[name] += not autograd.in_backward()
        else:
            context.ran_python = context.ran_locally = False
        leaves: Sequence[Tensor] = call.leaves
        if batch and batch.spec.varying:
            leaves = batch.inputs(leaves)
            for index in (i for i, _ in batch.spec.varying if i in compiled.input_updates):
                raise OptionError(f"Forward writes to {call.kind.names[index]}, which is padded or joined. Clone it.")
        rows = batch.rows(compiled.program.mesh, selection.order) if batch else None
        state = CallState(binding, rows, selection.seed, siblings.sibling)
        outputs = state.forward(leaves)
        if compiled.differentiable:
            end = None
            if isinstance(gatherer, LocalGatherer):
                gatherer.compiled_calls.append(state)
                end = gatherer.token
            elif name and batch and not autograd.in_backward():
                context.child_calls[name] = state
            chain.connect(state, leaves, outputs, end)
        if batch and batch.spec.padded:
            self._padding.trim(outputs, call, batch, binding)
        if isinstance(caller, gathered.Scope) and caller.meter:
            caller.meter.note_child(leaves, outputs)
        if isinstance(caller, gathered.Scope) and caller.tracker and not batch:
            caller.tracker.follow(leaves, outputs, compiled.output_shapes, lambda: (context.number, compiled.serial))
        return outputs

    def _run_python(
        self, given: Invocation[CacheEntry], route: _Route, why: RunAsPython, gatherer: gathered.Gatherer | None
    ) -> Any:
        part, entry, options = self.part, route.call.kind, route.call.kind.key.options
        if why.is_alone:
            if gatherer:
                return self.fallback.run_nested(gatherer, part, options.method, given.args, given.kwargs)
            self.context.has_run_python = self.context.ran_locally = True
            return self.fallback.run_local(part, given, None)
        part.deferral.finish()
        if not part.name:
            self.context.part_calls.clear()
        is_new = why.warns and part.name not in self.context.reasons
        try:
            if gatherer:
                result = self.fallback.run_nested(gatherer, part, options.method, given.args, given.kwargs)
            elif self._is_local(route.call, why):
                result = self.fallback.run_local(part, given, self._batcher.own_rows(given))
            else:
                result = self.fallback.run_whole(part, route.call, route.batch)
        except Exception:
            # Tracing may have failed for a mistake in this very call. The next one gets a new try.
            entry.untraceable = None if is_new else entry.untraceable
            raise
        entry.has_run_python = True
        self._note_python(route.call, why)
        return result

    def _is_local(self, call: Invocation[CacheEntry], why: RunAsPython) -> bool:
        options, is_wanted = call.kind.key.options, self.context.options.fallback == "local"
        return why.is_local or options.keeps_rows_apart or (is_wanted and not options.is_whole)

    def _note_python(self, call: Invocation[CacheEntry], why: RunAsPython) -> None:
        self.context.note_python(self.part.name, self._is_local(call, why))
        if why.warns:
            self.context.warn_of_python(self.part.name, why.reason, self._is_local(call, why))

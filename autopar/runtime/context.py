"""``ModelContext``, what the calls of one compiled model share, and ``ModelPart``, one module of it."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.compat import autograd, patches
from autopar.base.compat.modules import ModuleTree, own_buffers
from autopar.base.errors import AutoparError
from autopar.ir.layout.spec import MeshShape
from autopar.job.allocator import suit_device_allocator, suit_host_allocator
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.comm.turns import arbiter_of
from autopar.job.mesh import reshaped
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.runtime.budget import Backlog
from autopar.runtime.interface import Compiled, Compiler
from autopar.runtime.measure.meter import Meter
from autopar.state.optim.guards import parameters_of
from autopar.state.parameters import adoption, copies, gradients, masters, unfilled
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.whole import ranks
from autopar.state.tensors.whole.tensor import WholeDTensor

_COSTLY_OUTPUT_SHARE = 0.05
_numbers = itertools.count()
_contexts: weakref.WeakSet[ModelContext] = weakref.WeakSet()


class ModelContext:
    """One model on one mesh: its options, its compiler, and what has been compiled for it."""

    def __init__(self, model: nn.Module, comm: Comm, options: Options, compiler: Compiler) -> None:
        self.model, self.comm, self.options, self.compiler = model, comm, options, compiler
        self.number: int = comm.broadcast_object(next(_numbers))
        self.arbiter = arbiter_of(comm)
        self.tree = ModuleTree(model)
        self.plain_trains: set[Callable[..., Any]] = {nn.Module.train}
        """The classes' ``train`` methods that do nothing unless the mode changes."""
        self.plans: list[Plan] = []
        self.graphs: list[fx.GraphModule] = []
        self.serials, self.positions = itertools.count(), itertools.count()
        self.backlog = Backlog()
        self.meter = Meter(model, comm, options, compiler.input_hints(model))
        self.reasons: dict[str, str] = {}
        """Why each module runs as Python, by its name, where users are told."""
        self.has_run_python = False
        self.part_plans: dict[str, Plan] = {}
        self.part_calls: Counter[str] = Counter()
        self.ran_python = False
        """Whether the model's latest call ran as Python."""
        self.ran_locally = False
        """Whether it did so on this rank's own rows."""
        self.shares_buffers = True
        """Whether buffers that ranks change from their own rows get the first one's values: DDP's option."""
        self.check_caller: Callable[[], None] = lambda: None
        """Refuses the first call of a kind, if it comes from a trainer that has set no ``around``."""
        self.around: Callable[..., Any] | None = None
        """A trainer's ``around(run, module, args, kwargs)``, through which every outermost call goes. It makes the call
        with ``run(args, kwargs, outputs=None, own_losses=False)``."""
        self.child_calls: dict[str, Any] = {}
        """The script's latest call of each child with local rows. Until a backward ends, other ranks may need this one
        in its backward, even if the script has dropped the outputs here."""
        self.deferrals: list[gradients.Deferral] = []
        """Those that ``no_sync`` applies to: the model's, and those of children that have most of its parameters."""
        self.is_over = False
        self._said: set[str] = set()
        self._unfilled: set[str] = set()
        patches.install("optimizer step, after", _after_step)
        self.adopt(with_buffers=True)
        _contexts.add(self)

    def comm_on(self, shape: MeshShape) -> Comm:
        """The same ranks, in the same order, as a mesh of this shape. A collective call."""
        return self.comm if shape == self.comm.shape else Comm.of(reshaped(self.comm.mesh, shape))

    def adopt(self, with_buffers: bool = False) -> None:
        """Take over the parameters that are new, as all are at first."""
        agreement.require_equal(self.comm, {"step": "compiling", **adoption.describe(self.model)})
        with torch.inference_mode(False), torch.no_grad():
            self._unfilled |= adoption.adopt(self.model, self.comm, self.options)
            for name, parameter in self.model.named_parameters():
                ranks.label(parameter, f"{name} of model {self.number}")
            # A buffer that was computed from a parameter, as a pruning mask is, is sharded like it.
            for table in map(own_buffers, self.model.modules()):
                table.update({key: x.full_tensor().detach() for key, x in table.items() if isinstance(x, DTensor)})
            if with_buffers:
                adoption.adopt_buffers(self.model, self.comm)
                self._unfilled |= unfilled.names(self.model)

    @property
    def unfilled(self) -> set[str]:
        if self._unfilled:
            self._unfilled &= unfilled.names(self.model)
        return self._unfilled

    def check_filled(self) -> None:
        if names := sorted(self.unfilled):
            listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
            raise AutoparError(
                f"The model was built on the meta device, and there are no values yet for {listed}. Fill it with "
                "autopar.load(path, model) or model.load_state_dict(...), or build it under autopar.init_sharded(mesh)."
            )

    @property
    def plan(self) -> Plan | None:
        if not self.ran_python:
            return self.plans[-1] if self.plans else None
        parts = {name: (plan, self.part_calls[name]) for name, plan in self.part_plans.items()}
        outer = {".".join(name.split(".")[:end]) for name in self.reasons if name for end in range(name.count(".") + 1)}
        innermost = [reason for name, reason in self.reasons.items() if name not in outer]
        return self.compiler.combine(self.model, parts, list(dict.fromkeys(innermost)))

    def publish(self, compiled: Compiled, name: str) -> None:
        """List a compilation of the module of this name, at its first use."""
        self.meter.note_compilation()
        self.plans.append(compiled.plan)
        self.graphs += compiled.program.graphs
        if self.comm.device.type == "cpu":
            suit_host_allocator(compiled.plan.peak_memory, compiled.plan.budget)
        elif compiled.plan.host_memory or not compiled.plan.settings.get("cuda_graphs"):
            suit_device_allocator(compiled.plan.peak_memory, self.comm.device)
        if not name:
            self._warn_of_costly_outputs(compiled)

    def _warn_of_costly_outputs(self, compiled: Compiled) -> None:
        joint, plan = compiled.trace.joint, compiled.plan
        shares: dict[str, float] = defaultdict(float)
        for name, node in zip(joint.output_names, joint.outputs, strict=True):
            time_s = plan.output_times.get(name, 0.0) * self.options.accumulation if node.meta["value"].shape else 0.0
            shares[name.partition(".")[0]] += time_s / plan.step_time if time_s else 0.0
        advice = 'If you do not need it, list the outputs that you do, such as outputs=["loss"].'
        if len(shares) == 1:
            advice = "If you only compute a loss from it, do that inside forward."
        for name, share in shares.items():
            if share > _COSTLY_OUTPUT_SHARE and name not in (self.options.outputs or ()):
                self.warn_once(
                    f"output {name}", f"Delivering the output {name!r} takes {share:.0%} of the step. {advice}"
                )

    def note_python(self, name: str, is_local: bool) -> None:
        """The module of this name runs as Python."""
        self.has_run_python = True
        if not name:
            self.ran_python, self.ran_locally = True, is_local

    def warn_of_python(self, name: str, reason: str, is_local: bool) -> None:
        self.reasons.setdefault(name, reason)
        how = "on whole tensors on every rank, and its children are compiled one by one. That is slower."
        if is_local:
            how = "on each rank's own rows, as under DDP: its losses and statistics are the rank's own."
        elif self.options.batch == "local":
            how += ' With fallback="local" it runs on each rank\'s own rows instead.'
        self.warn_once("python", f"{reason} Its Python runs {how}")

    def rejoin(self) -> None:
        """At the end of a backward. Once ranks have made different calls, some may still have gradients to reduce."""
        if self.arbiter.has_split and self.arbiter.rejoined != autograd.backward_number():
            self.arbiter.rejoined = autograd.backward_number()
            agreement.require_equal(self.comm, {"step": "ending a backward"})
        self.meter.end_backward()
        self.child_calls.clear()
        self.arbiter.is_mid_step = False

    def hand_over(self) -> None:
        """Give the model up, for another ``compile``."""
        self.is_over = True
        _contexts.discard(self)
        for parameter in self.model.parameters():
            masters.release(parameter, self.number)
            copies.drop(local_of(parameter))

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.comm.log.warning("%s", message)

    def state_bytes(self, parameters: Iterable[Tensor], on_host: bool = False) -> int:
        """The memory of these masters, with their gradients and optimizer state."""
        tensors = 2 + self.options.optimizer_states
        total = 0.0
        for parameter in (p for p in parameters if isinstance(p, DTensor)):
            master, *narrow = copies.with_copy(parameter)
            total += 0 if on_host else sum(copy.nbytes for copy in narrow)
            if masters.is_offloaded(parameter) == on_host:
                total += master.nbytes * (tensors if parameter.requires_grad else 1)
        return round(total)

    def host_bytes(self, parameters: Iterable[Tensor]) -> int:
        """The host memory of these masters and, unless this model has a budget of its own, of the other models."""

        def shared_bytes() -> int:
            others = (other for other in _contexts if other is not self and self.options.host_memory is None)
            held = ([c.state_bytes(c.model.parameters(), True), *(p.host_memory for p in c.plans)] for c in others)
            return sum(map(max, held))

        if shared_bytes():
            gc.collect()  # They may be garbage by now.
        return self.state_bytes(parameters, on_host=True) + shared_bytes()

    def shared_bytes(self) -> int:
        """Device memory of the other models in this process."""
        others = [other for other in _contexts if other is not self and other.comm.device == self.comm.device]
        return sum(max([c.state_bytes(c.model.parameters()), *(p.peak_memory for p in c.plans)]) for c in others)


class ModelPart:
    """A module whose calls autopar serves: the model itself, whose name is empty, or one of its children."""

    def __init__(self, context: ModelContext, module: nn.Module, name: str = "", root: ModelPart | None = None) -> None:
        self.context, self.module, self.name = context, module, name
        self.label = name or type(module).__name__
        self.title = f"{self.label} of model {context.number}"
        self.code = agreement.digest(self.title)
        self.has_own_call = type(module).__call__ is not nn.Module.__call__
        self.position = next(context.positions)
        self.deferral = gradients.Deferral()
        self.elements = sum(parameter.numel() for parameter in module.parameters())
        self.is_most: bool = root is None or 2 * self.elements > root.elements
        """Whether it has most of the model's parameters."""
        if self.is_most:
            context.deferrals.append(self.deferral)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    first = next((p for p in parameters_of(optimizer) if isinstance(p, WholeDTensor)), None)
    if first is None:
        return
    arbiter_of(Comm.of(first.device_mesh)).steps += 1
    for context in _contexts:
        context.meter.end_update(optimizer)
    # Fused and foreach steps leave a DTensor's version alone, and a later backward must know that it has changed.
    if any(context.backlog.calls or context.has_run_python for context in _contexts):
        stepped = parameters_of(optimizer)
        torch.autograd.graph.increment_version([p for p in stepped if masters.is_claimed(p) and p.grad is not None])

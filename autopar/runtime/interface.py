"""What the runtime asks of a compiler. The runtime itself knows nothing of tracing, planning or code generation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, fx, nn

from autopar.base.errors import TraceError
from autopar.ir import tree
from autopar.ir.layout.sizes import Hints
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.ir.packing import Kept
from autopar.ir.padding import PaddingProof
from autopar.ir.program import Program
from autopar.ir.residency import Residency
from autopar.ir.trace import Trace
from autopar.plan import Plan

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Sample: TypeAlias = Mapping[int, np.ndarray]
"""By input: the values of some of its rows, where those may tell how much work a call is."""
Storage: TypeAlias = Mapping[str, tuple[ShardingSpec, bool | Residency]]
"""By parameter name: the master's layout, and whether it is offloaded; once a plan has trained it there, how."""


class RowsCoupled(TraceError):
    """The request keeps rows apart, and forward does not."""


class UsesRanks(TraceError):
    """The request is for all ranks' rows, and forward deals with the other ranks itself."""


class GraphsDiffer(TraceError):
    """The request is for each rank's own rows, and the model's attributes send them different ways."""


class InputHint(NamedTuple):
    """What a library means by an input of some name."""

    fill: int | None = None
    """What pads the ends of its rows."""
    dim: int | None = None
    """The dimension of its rows, where that need not be inferred."""
    is_ragged: bool = False
    """A row may have any number of its entries, as of pictures."""
    is_zero_if_absent: bool = False
    numbers_documents: bool = False
    """It counts the positions of each document in a row."""
    counts_from_end: bool = False
    """It selects positions from the end of each row."""
    marks_tokens: bool = False
    """It is zero where a token is padding."""


InputHints: TypeAlias = Mapping[str | tuple[str, int], InputHint]
"""By the last part of an input's name; or by that and its number of dimensions, which comes first."""


class Load(NamedTuple):
    """What earlier calls have left in memory when this one starts."""

    held_bytes: int = 0
    """What they need for their backward, and cannot compute again."""
    accumulates: bool = False
    """Their gradients."""


@dataclass(frozen=True)
class Request:
    """A call to compile."""

    module: nn.Module
    name: str
    """The module's name in the model; empty for the model itself."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Like ``args``, with meta tensors of the global shapes."""
    is_whole: bool
    """Every rank passes and gets whole tensors, whatever the ``batch`` option says."""
    rows: Mapping[int, int]
    """The dimension of each input that holds the batch's rows."""
    dynamic: AbstractSet[tuple[int, int]] = frozenset()
    """The inputs and dimensions whose sizes stay symbols."""
    ragged: Mapping[int, int] = field(default_factory=dict)
    """Like ``rows``, for the inputs of which each rank passes its own number of entries."""
    storage: Storage = field(default_factory=dict)
    storage_mesh: MeshShape | None = None
    """The shape of the mesh that ``storage`` lies on."""
    reserved_bytes: int = 0
    """Memory of the model's other parameters."""
    shared_bytes: int = 0
    """Memory of the job's other models."""
    host_bytes: int = 0
    """What both keep on the host."""
    load: Load = Load()  # noqa: RUF009
    tangents: AbstractSet[int] | None = None
    retained: AbstractSet[int] = frozenset()
    entry: Callable[..., Any] | None = None
    """What to trace in place of the module, for a call that comes in below the module's ``__call__``."""
    outputs: tuple[str, ...] | None = None
    """The entries of the output to keep."""
    is_minor: bool = False
    """The module is one of many that run one after another, so it gets no pipeline."""
    keeps_rows_apart: bool = False
    """Each rank must get what it would from its own rows alone."""
    widths: tuple[int, ...] = ()
    """What to plan for, for each ``Packing``. By default, the sample's tokens, or rows without padding."""
    sight: tuple[Kept, ...] | None = None
    """The only ``sight_of`` its packings that the call has been checked for. ``None``: it will be, for any."""
    sample: Sample = field(default_factory=dict)
    like: Compiled | None = None
    """A compilation whose random numbers this one must repeat."""

    @property
    def shapes(self) -> Shapes:
        return tuple(meta.shape for meta in tree.flatten((self.args, self.kwargs))[0])

    def resized(self, shapes: Shapes) -> Request:
        args, kwargs = on_meta((self.args, self.kwargs), shapes, has_grad=True)
        return replace(self, args=args, kwargs=kwargs)


def on_meta(arguments: Any, shapes: Shapes, has_grad: bool) -> Any:
    """With meta tensors of these shapes. A tensor that is passed twice stays one, unless it gets two shapes."""
    leaves, structure = tree.flatten(arguments)
    keys = [(id(leaf), *shape) for leaf, shape in zip(leaves, shapes, strict=True)]
    with torch.inference_mode(False):
        metas = {
            key: torch.empty(key[1:], dtype=x.dtype, device="meta", requires_grad=has_grad and x.requires_grad)
            for key, x in zip(keys, leaves, strict=True)
        }
    return tree.unflatten(structure, [metas[key] for key in keys])


class Example(NamedTuple):
    """The tensors that this rank passes to a call, with which plans can be timed."""

    leaves: Sequence[Tensor]
    batch: Any
    """Their ``Batch``, if the rows are local."""


@dataclass(frozen=True)
class Compiled:
    """The compiler's answer to a request."""

    trace: Trace
    plan: Plan
    program: Program


class Compiler(Protocol):
    rank_blind_packages: tuple[str, ...]
    """Libraries whose models do not deal with other ranks, although their code may name ``torch.distributed``."""

    def trace(self, request: Request) -> Trace: ...

    def compile(self, request: Request, example: Example | None) -> Compiled:
        """A collective call. Its errors, ``RowsCoupled`` among them, are raised on every rank."""

    def peak_bytes(self, compiled: Compiled, values: Hints) -> int:
        """The plan's peak for other values of the symbols."""

    def input_hints(self, module: nn.Module) -> InputHints: ...

    def read_generate(self, module: nn.Module, kwargs: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
        """Whether its ``generate`` is known to take no gradients, and the keywords with which each rank runs it."""

    def holds_rows(self, request: Request, inputs: Sequence[int]) -> list[bool | None]:
        """Whether each of these inputs runs over the request's rows, if the graph tells. A collective call."""

    def prove_padding(self, trace: Trace, fills: Mapping[fx.Node, float], lengths: AbstractSet[Any]) -> PaddingProof:
        """Whether anything reads the padding, where these symbols are padded and these numbers fill the inputs."""

    def reads_order(self, trace: Trace) -> bool:
        """Whether any result may depend on the order of the batch's rows."""

    def trace_alone(self, request: Request) -> Trace | None:
        """A trace on this rank alone; ``None`` if that fails."""

    def budget_bytes(self) -> int:
        """What the model may use of a device. A collective call."""

    def combine(self, model: nn.Module, parts: Mapping[str, tuple[Plan, int]], reasons: Sequence[str]) -> Plan | None:
        """One plan for a model that runs in parts: each child's plan and how often it is called."""

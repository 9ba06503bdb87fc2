"""A stretch of a generated graph without collectives, compiled by Inductor when it is first called."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext
from torch.overrides import TorchFunctionMode

from autopar.base.compat.inductor import compile_boxed, compiling, fake_mode_with_shapes, named_source
from autopar.base.progress import Phase
from autopar.codegen.images import with_channels_last
from autopar.codegen.region_cache import compile_or_load
from autopar.ops.kernels.library import TRACEABLE
from autopar.ops.kernels.tables import table_gradient

aten = torch.ops.aten

Boxed = Callable[[list[Any]], Sequence[Any]]
"""Takes one list of arguments and empties it, so that each is freed after its last use."""

MAX_VERSIONS = 8
"""Arguments that none of this many compilations of a region fits run without Inductor."""

_MAX_REMEMBERED_SHAPES = 4096


class RegionProgress:
    """The regions of one program, whose compilation is reported as one phase."""

    def __init__(self) -> None:
        self.phase, self.size, self.begun = Phase("Compiling with Inductor"), 0, 0


class _InlineKernels(TorchFunctionMode):
    """Runs our operators' Python kernels in their place, so that Inductor can fuse what is inside."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is aten.embedding_dense_backward.default:
            func = table_gradient
        return TRACEABLE.get(func, func)(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Version:
    code: Boxed
    fits: Callable[[list[Any]], bool]


def _describe(args: list[Any]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.stride(), x.dtype, x.is_cuda) if isinstance(x, Tensor) else x for x in args])


def _sizes(x: Any) -> Sequence[Any]:
    return x.shape if isinstance(x, Tensor) else (x,)


def _kinds(args: list[Any]) -> list[Any]:
    """What a compilation fixes apart from sizes and strides."""
    return [(x.ndim, x.dtype, x.device) if isinstance(x, Tensor) else int if type(x) is int else x for x in args]


def _joins_sums(graph: fx.Graph) -> bool:
    """Whether it concatenates the result of a sum, as for the gradient of an adaptive norm's scales and shifts."""
    sums: set[fx.Node] = set()
    for node in graph.nodes:
        reads_sum = not sums.isdisjoint(node.all_input_nodes)
        if reads_sum and node.target in (aten.cat.default, aten.stack.default):
            return True
        is_weights_gradient = node.target is operator.getitem and "norm_backward" in str(node.args[0]) and node.args[1]
        is_sum = node.target in (aten.sum.dim_IntList, aten.mean.dim) or is_weights_gradient
        if is_sum or (reads_sum and len(node.all_input_nodes) == 1):
            sums.add(node)
    return False


class Region:
    """At first only the ``varying`` (argument, dimension) pairs are symbols. Sizes that are seen to change join them.

    Inductor picks reduction kernels by timing them, so ranks may round differently. Where other ranks repeat some of
    the work, ``has_replicas`` forbids that.
    """

    def __init__(
        self,
        graph_module: fx.GraphModule,
        has_replicas: bool = True,
        progress: RegionProgress | None = None,
        varying: Iterable[tuple[int, int]] = (),
    ) -> None:
        self.graph_module, self._has_replicas, self._progress = graph_module, has_replicas, progress or RegionProgress()
        self._progress.size += 1
        self.versions: list[_Version] = []
        self.__name__ = "region"
        self._known: dict[tuple[Any, ...], Boxed] = {}
        self._first_sizes: dict[tuple[int, int], Any] = {}
        self._varying = set(varying)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self.code_for(args)(args)

    def code_for(self, args: list[Any]) -> Boxed:
        description = _describe(args)
        code = self._known.get(description)
        if code is None:
            if len(self._known) >= _MAX_REMEMBERED_SHAPES:
                self._known.clear()
            code = self._known[description] = self._find_or_compile(args)
        return code

    def _find_or_compile(self, args: list[Any]) -> Boxed:
        for version in self.versions:
            if version.fits(args):
                return version.code
        if len(self.versions) >= MAX_VERSIONS:
            return self._eager
        for index, x in enumerate(args):
            for dim, size in enumerate(_sizes(x)):
                if self._first_sizes.setdefault((index, dim), size) != size:
                    self._varying.add((index, dim))
        self._progress.begun += not self.versions
        detail = " for new sizes" if self.versions else f", part {self._progress.begun} of {self._progress.size}"
        try:
            with self._progress.phase.running(detail):
                self.versions.append(self._compile(args))
        except Exception as error:
            # Other ranks wait in the next collective, and the uncompiled graph gives the same numbers.
            logging.getLogger("autopar").warning(
                "Inductor could not compile a part of the model, which runs eagerly instead: %s", error, exc_info=True
            )
            self.versions.append(_Version(self._eager, lambda args: True))
        return self.versions[-1].code

    def _eager(self, args: list[Any]) -> Sequence[Any]:
        return fx.Interpreter(self.graph_module).boxed_run(args)

    def _compile(self, args: list[Any]) -> _Version:
        mode, kinds = fake_mode_with_shapes(), _kinds(args)
        fakes = [self._fake(mode, index, x) for index, x in enumerate(args)]

        def inlined(*inputs: Any) -> Any:
            with _InlineKernels():
                return with_channels_last(self.graph_module)(*inputs)

        with compiling(mode, self._has_replicas, _joins_sums(self.graph_module.graph)):
            if self._varying:
                code, _ = compile_boxed(inlined, fakes)
            else:
                code = compile_or_load(self.graph_module, inlined, fakes)
        guarded = [index for index, x in enumerate(args) if isinstance(x, Tensor) or type(x) is int]
        guards = mode.shape_env.produce_guards_expression([fakes[index] for index in guarded], ignore_static=False)

        def fits(others: list[Any]) -> bool:
            values = [others[index] for index in guarded]
            return _kinds(others) == kinds and (not guards or mode.shape_env.evaluate_guards_expression(guards, values))

        return _Version(code, fits)

    def _fake(self, mode: Any, index: int, x: Any) -> Any:
        source = named_source(f"argument{index}")
        dynamic = [
            DimDynamic.DUCK if (index, dim) in self._varying else DimDynamic.STATIC for dim in range(len(_sizes(x)))
        ]
        if isinstance(x, Tensor):
            # Detached, one tensor passed twice gives two inputs, and a view does not bring its base along.
            context: Any = StatelessSymbolicContext(dynamic_sizes=dynamic)
            return mode.from_tensor(x.detach(), source=source, symbolic_context=context, static_shapes=False)
        if type(x) is int and x > 1 and (index, 0) in self._varying:
            symbol = mode.shape_env.create_symbol(x, source, DimDynamic.DUCK)
            return mode.shape_env.create_symintnode(symbol, hint=x, source=source)
        return x

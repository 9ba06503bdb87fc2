"""``compile``, ``solve`` and ``compare``."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar import planner
from autopar.base.errors import OptionError, PlanError
from autopar.frontends.choice import PlanChooser
from autopar.frontends.compiler import MeshCompiler, trace_for
from autopar.frontends.integrations.huggingface.inputs import input_hints
from autopar.frontends.integrations.pretrained.adapters import keep_adapters_whole
from autopar.frontends.integrations.pretrained.export import redirect_saving
from autopar.frontends.integrations.quantized.layers import packed_blanks
from autopar.frontends.integrations.quantized.packing import pack_layers
from autopar.frontends.integrations.unattached import GuardedModule, refuse_lightning
from autopar.frontends.measuring.cache import PlanCache, Plans
from autopar.ir import tree
from autopar.ir.trace import Trace
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.hardware.cluster import Cluster
from autopar.job.mesh import check_mesh, init_mesh, reshaped
from autopar.plan import Plan
from autopar.plan.comparison import Comparison
from autopar.plan.options import Options, parse_clusters, parse_options
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.sample import take_sample
from autopar.runtime.batch.spec import BatchSpec, InputRoles, RankInputs
from autopar.runtime.context import ModelContext
from autopar.runtime.dispatch.redirect import earlier_context
from autopar.runtime.interface import Example, Request
from autopar.runtime.module import ParallelModule
from autopar.state.optim import guards
from autopar.state.parameters import adoption
from autopar.state.parameters.parking import refuse_inside_block
from autopar.state.parameters.wrapper import unwrapped

Inputs: TypeAlias = tuple[Any, ...] | Mapping[str, Any]
Where: TypeAlias = DeviceMesh | Cluster | list[Cluster] | str | os.PathLike[str]

_NEEDS_MESH = "runs plans, so it needs a real mesh in place of a cluster. Pass autopar.init_mesh(), under torchrun."
_logger = logging.getLogger("autopar")


def compile(
    model: nn.Module,
    mesh: DeviceMesh | Literal["auto"] | None = None,
    example_inputs: Inputs | None = None,
    **options: Any,
) -> ParallelModule:
    """Take ``model`` over and return it parallelised on ``mesh``. Every rank calls this; rank 0's weights win.

    The plan is made now from ``example_inputs`` (a tuple of arguments or a dict of keywords), or at the first call.
    With ``mesh="auto"`` the planner picks the shape. docs/reference.md lists the options.
    """
    return compile_with(model, mesh, example_inputs, options, follows_autocast=False)


def compile_with(
    model: nn.Module, mesh: Any, example_inputs: Inputs | None, options: Mapping[str, Any], follows_autocast: bool
) -> ParallelModule:
    refuse_inside_block("autopar.compile")
    model = unwrapped(model)

    is_auto, mesh = _is_auto(mesh), None if _is_auto(mesh) else mesh

    def check(comm: Comm | None) -> Options:
        parsed = dataclasses.replace(parse_options(options), searches_mesh=is_auto, follows_autocast=follows_autocast)
        if example_inputs is not None:
            as_arguments(example_inputs)
        with packed_blanks(model):
            adoption.check_model(model, comm)
        earlier_context(model)
        if comm and parsed.plan and is_auto and math.prod(parsed.plan.mesh) == comm.size:
            return dataclasses.replace(parsed, searches_mesh=False)
        if comm and parsed.plan and parsed.plan.mesh != comm.shape:
            raise PlanError(
                f"The plan is for a mesh of shape {parsed.plan.mesh}, and this one is {comm.shape}. "
                f"Run it on autopar.init_mesh({parsed.plan.mesh}), or make a plan for this mesh."
            )
        return parsed

    if mesh is None and not dist.is_initialized():
        check(None)
    comm = Comm.of(check_mesh(init_mesh() if mesh is None else mesh))
    parsed = agreement.everywhere(comm, "checking the arguments of compile", lambda: check(comm), OptionError)
    agreement.require_equal(
        comm, {**_describe(parsed), "option example_inputs": "given" if example_inputs is not None else "None"}
    )
    if parsed.plan:
        comm = Comm.of(reshaped(comm.mesh, parsed.plan.mesh))
    module = _take_over(model, comm, parsed)
    if example_inputs is not None:
        module._dispatcher.prepare(*as_arguments(example_inputs))
    return module


def solve(model: nn.Module, where: Where, example_inputs: Inputs, **options: Any) -> Plan:
    """The best plan for ``model`` on a mesh or a ``Cluster``. The model stays as it is, and may have meta weights.

    ``where`` may be text: ``"h100:8x8"``, or ``"h100:64"`` to search the mesh shapes too. With a mesh, every rank calls
    this. With ``batch="local"``, ``example_inputs`` are one rank's rows.
    """
    with packed_blanks(model):
        if _is_real(where):
            chooser, trace, request, parsed, example = _on_mesh(model, where, example_inputs, options)
            return chooser.choose(trace, request, parsed, example)
        found = _offline(model, where, example_inputs, options, compares=False)[""]
    assert found is not None
    return found


def compare(
    model: nn.Module, where: Where, example_inputs: Inputs, *, measure: bool = False, **options: Any
) -> Comparison:
    """The plan of ``"auto"`` and of each manual strategy, or ``None`` where it does not fit. It prints as a table.

    The arguments are those of ``solve``. Where mesh shapes are searched, each strategy gets its best. With ``measure``
    each plan runs on the mesh, with copies of the weights, and gets its ``measured_step_time``.
    """
    if not isinstance(measure, bool):
        raise OptionError(f"`measure` is True or False, not {measure!r}.")
    if measure and not _is_real(where):
        raise OptionError(f"`measure` {_NEEDS_MESH}")
    for name in ("strategy", "plan"):
        if options.get(name) not in (None, "auto"):
            raise OptionError(f"compare plans every strategy, so it takes no `{name}`. Use solve for a single plan.")
    with packed_blanks(model):
        if _is_real(where):
            chooser, trace, request, parsed, example = _on_mesh(model, where, example_inputs, options, measure)
            return chooser.compare(trace, request, parsed, example, measures=measure)
        return Comparison(_offline(model, where, example_inputs, options, compares=True))


def _take_over(model: nn.Module, comm: Comm, options: Options) -> ParallelModule:
    if earlier := earlier_context(model):
        earlier.hand_over()
    pack_layers(model)
    context = ModelContext(model, comm, options, MeshCompiler(model, comm, options))
    guards.install(model, half_masters=options.precision is torch.float16 and not options.master_weights)
    context.check_caller = refuse_lightning
    redirect_saving(model)
    keep_adapters_whole()
    model_class: Any = type(model)
    return GuardedModule.like(model_class)(context, functools.partial(_take_over, comm=comm, options=options))


def _on_mesh(
    model: nn.Module, where: Any, example_inputs: Inputs, options: Mapping[str, Any], measure: bool = False
) -> tuple[PlanChooser, Trace, Request, Options, Example]:
    model = unwrapped(model)
    adoption.check_model(model)
    refuse_inside_block("autopar.solve")
    comm = Comm.of(check_mesh(init_mesh() if _is_auto(where) else where))
    parsed = agreement.everywhere(comm, "checking options", lambda: parse_options(options), OptionError)
    parsed = dataclasses.replace(parsed, searches_mesh=_is_auto(where))
    agreement.require_equal(comm, {**_describe(parsed), "option measure": str(measure)})
    request, spec = agreement.everywhere(
        comm, "reading the inputs", lambda: _request(model, example_inputs, parsed, comm.size), OptionError
    )
    compiler = MeshCompiler(model, comm, parsed)
    compiler.budget_bytes()
    with torch.enable_grad():
        trace = compiler.trace(request)
    batch = None if request.is_whole else Batch(comm, spec, tuple(map(tuple, spec.shapes)))
    return compiler.chooser, trace, request, parsed, Example(tree.flatten(as_arguments(example_inputs))[0], batch)


def _offline(
    model: nn.Module, where: Where, example_inputs: Inputs, options: Mapping[str, Any], compares: bool
) -> Plans:
    model = unwrapped(model)
    adoption.check_model(model)
    parsed, clusters, name = parse_options(options), parse_clusters("where", where), type(model).__name__
    if parsed.tune:
        raise OptionError(f"`tune` {_NEEDS_MESH}")
    request, _ = _request(model, example_inputs, parsed, math.prod(clusters[0].shape))
    _logger.info("Tracing %s", name)
    with torch.enable_grad():
        joint = trace_for(request, parsed, "cpu").joint
    cluster, parsed = clusters[0], dataclasses.replace(parsed, searches_mesh=len(clusters) > 1)

    def search() -> Plans:
        work: Any = planner.compare_plans if compares else planner.make_plan
        found = work(joint, cluster.shape, cluster, parsed, model_name=name, progress=_logger.info)
        return found if compares else {"": found}

    return PlanCache(joint, cluster, parsed, model_name=name, compares=compares).through(search)


def _request(model: nn.Module, example_inputs: Inputs, options: Options, size: int) -> tuple[Request, BatchSpec]:
    leaves, structure = tree.flatten(as_arguments(example_inputs))
    shapes = tuple(tuple(leaf.shape) for leaf in leaves)
    names, ranks = tree.input_names(model.forward, structure), size if options.batch == "local" else 1
    roles = InputRoles(model, input_hints(model), options.batch_dims, options.pad)
    spec = roles.infer(names, [RankInputs(shapes)] * ranks)
    metas = [
        torch.empty(shape, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad)
        for leaf, shape in zip(leaves, spec.shapes, strict=True)
    ]
    args, kwargs = tree.unflatten(structure, metas)
    is_whole, sample = options.batch == "global", take_sample(leaves, spec.dims, None, None)
    ragged = {} if is_whole else spec.ragged_dims
    request = Request(
        model, "", args, kwargs, is_whole, spec.dims, ragged=ragged, outputs=options.outputs, sample=sample
    )
    return request, spec


def _is_real(where: Where) -> bool:
    return isinstance(where, DeviceMesh) or _is_auto(where)


def _is_auto(mesh: Any) -> bool:
    return isinstance(mesh, str) and mesh.strip().lower() == "auto"


def as_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    raise OptionError(
        f"`example_inputs` is a tuple of arguments or a dict of keywords, not {type(example_inputs).__name__}."
    )


def _describe(options: Options) -> agreement.View:
    view = {"step": "comparing options"}
    for name, value in vars(options).items():
        if isinstance(value, Plan):
            value = f"a plan with hash {agreement.digest((value.mesh, value.decisions)):x}"
        elif isinstance(value, Cluster):
            value = f"{value.name} with hash {agreement.digest(value.to_dict()):x}"
        view[f"option {name}"] = str(value)
    return view

"""Real gloo ranks for tests. They serve one test after another, which saves their imports and warm-up."""

import contextlib
import functools
import gc
import inspect
import operator
import os
import shutil
import sys
from importlib.util import find_spec
from unittest import mock

import highspy
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from autopar.job import mesh
from autopar.job.comm import lanes
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import watch
from autopar.job.launch import LocalRanks, run_ranks
from autopar.runtime.fallback import collectives

# On a GPU, or beside torchao, importing these starts CUDA, which forked ranks could then not use.
_TRANSFORMERS = ("transformers.modeling_utils", "transformers.generation.utils")
_TRAINERS = ("transformers.trainer", "peft", "lightning", "trl.trainer.sft_trainer", "diffusers.models.modeling_utils")
_ON_CPU = (*_TRAINERS, "torch._inductor.compile_fx")
_LATE = (
    "torch.export._trace",
    "torch.distributed.tensor.debug",
    "sympy.tensor.tensor",
    "sympy.physics.units",
    "pydantic.type_adapter",
)
"""What libraries import at their first use."""
PRELOAD = ("pytest", *_LATE, *(() if find_spec("torchao") else _TRANSFORMERS if torch.cuda.is_available() else _ON_CPU))
_MAX_FILES = 200
"""Whatever keeps an earlier group keeps its sockets, and a thread that polls them."""
_MOST_OBJECTS = 100_000
_idle = {}


def on_ranks(function, ranks, *args, timeout=300):
    """Each rank's result of the module-level ``function``; a failure on any rank is raised here.

    The job has a process group of its own. Ranks that fail, or are left changed, serve no other test.
    """
    processes = _idle.pop(ranks, None) or LocalRanks(ranks, PRELOAD)
    with contextlib.ExitStack() as stack:
        stack.callback(processes.close)
        results, are_clean = zip(*processes.run(_run_and_restore, function, args, timeout=timeout), strict=True)
        if all(are_clean):
            _idle[ranks] = processes
            stack.pop_all()
    return list(results)


def on_new_ranks(function, ranks, *args, timeout=300):
    """For tests of the process itself: its start, its resident memory or its death."""
    return run_ranks(function, ranks, *args, timeout=timeout, preload=PRELOAD)


def close_idle_ranks():
    while _idle:
        _idle.popitem()[1].close()


def forget_plans():
    """So that a test which counts or replaces searches finds none of another's in the cache."""
    if folder := os.environ.get("AUTOPAR_CACHE"):
        shutil.rmtree(os.path.join(folder, "plans"), ignore_errors=True)


def spare_the_collector():
    """Every full collection, and trainers ask for many, would walk all that earlier tests have imported and cached."""
    gc.enable()
    gc.set_threshold(_MOST_OBJECTS)
    gc.collect()
    if len(gc.get_objects()) > _MOST_OBJECTS:  # Not always: what is set aside stays, even once it is garbage.
        gc.freeze()


@functools.cache
def solve_on_one_thread():
    """The first run of HiGHS sizes its pool, whose idle threads spin for longer than these problems take."""
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("threads", 1)
    solver.run()


def _run_and_restore(function, args):
    solve_on_one_thread()
    if dist.get_rank() == 0:
        forget_plans()
    store, rank, ranks = _get_default_store(), dist.get_rank(), dist.get_world_size()
    switches, namespaces = _switches(), [(owner, dict(vars(owner))) for owner in _modules_and_classes()]
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # Any torch.compile turns it off for good.
    with mock.patch.dict(os.environ), contextlib.chdir("."):
        result = function(*args)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    store.set(f"done/{rank}", "")
    store.wait([f"done/{each}" for each in range(ranks)])
    _leave_the_groups()
    spare_the_collector()  # Models of this job must not meet the next one's process group.
    is_unchanged = _switches() == switches and all(_still_has(*pair) for pair in namespaces)
    return result, is_unchanged and len(os.listdir("/dev/fd")) < _MAX_FILES and not torch.cuda.is_initialized()


def _leave_the_groups():
    """Each has a thread that polls, also in idle ranks."""
    watch.stop_all()
    for cache in (lanes._host, mesh._all_ranks, mesh._select_device):
        cache.cache_clear()
    for table in (Comm._cache, mesh._meshes, collectives._meeting):
        table.clear()
    _clear_sharding_prop_cache()
    if dist.is_initialized():
        dist.destroy_process_group()


def _switches():
    return {
        "modes": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "collectives": [id(inspect.unwrap(value)) for value in vars(dist).values() if type(value) is type(on_ranks)],
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _modules_and_classes():
    for name in [name for name in sys.modules if name.startswith(("autopar", "tests"))]:
        yield (module := sys.modules[name])
        yield from [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]


def _still_has(owner, before):
    """Whether no test has replaced a function of this module or class, or a plain value of the module."""
    now = vars(owner)
    return all(map(operator.is_, map(now.get, before), before.values())) or all(
        now.get(key) is value if callable(value) else now.get(key) == value
        for key, value in before.items()
        if callable(value) or (inspect.ismodule(owner) and type(value) in (bool, int, float, str))
    )


def restart_with_a_mortal_rank(folder):
    """The launcher ends a job whose rank dies, so the last rank forks and the fork takes part in a new group.

    Returns the fork's exit status in the process that waited for it, and ``None`` in the group's members.
    """
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    if rank == ranks - 1 and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    return None

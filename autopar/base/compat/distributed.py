"""Process groups, their records, and meshes of them."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _unflatten_dense_tensors as views_like
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _coalescing_manager as coalescing
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.rendezvous import _rendezvous_handlers


@contextmanager
def before_group_use(callback: Callable[[], Any]) -> Iterator[None]:
    """Every collective, ``get_rank`` and ``get_world_size`` start by asking whether this rank is in the group."""
    original = c10d._rank_not_in_group
    c10d._rank_not_in_group = lambda group: callback() or original(group)
    try:
        yield
    finally:
        c10d._rank_not_in_group = original


def wrap_rendezvous(change: Callable[[Any, int, int], Any]) -> None:
    """Ranks that meet by ``env://`` get ``change(store, rank, ranks)`` for their store."""
    original = _rendezvous_handlers["env"]

    def handler(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        return ((change(store, rank, ranks), rank, ranks) for store, rank, ranks in original(*args, **kwargs))

    _rendezvous_handlers["env"] = handler


def default_timeout_s() -> float:
    """The timeout that the job gave to ``init_process_group``."""
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(world._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def unfinished_collectives(backend: str) -> list[dict[str, Any]]:
    """The flight recorder's entries for them, the oldest first."""
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    record = pickle.loads(getattr(torch._C._distributed_c10d, name)(True, True, True))
    return [entry for entry in record.get("entries", ()) if not entry["retired"]]


def collectives_started() -> int:
    """How many collectives this rank has handed to the job's own NCCL communicator."""
    world: Any = dist.group.WORLD
    if "nccl" not in dist.get_backend_config():
        return 0
    return world._get_backend(torch.device("cuda"))._get_sequence_number_for_group()


def group_from_store(members: Sequence[int], backend: str, store: dist.Store, name: Any) -> dist.ProcessGroup:
    """A new group of these ranks, in rising order, with the job's timeout. No other rank takes part.

    ``new_group`` cannot do this: in a job with a ``device_id`` it splits the world's communicator, which waits for
    all ranks, and it derives the group's name from how many other groups each member has.
    """
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(members),
            members.index(dist.get_rank()),
            list(members),
            dist.Backend(backend),
            store,
            name,
            timeout=timedelta(seconds=default_timeout_s()),
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(members)}
    return group


def mesh_of_groups(device_type: str, ranks: Tensor, groups: Sequence[dist.ProcessGroup]) -> DeviceMesh:
    """``DeviceMesh.from_group`` without names for the axes, so that the mesh equals any other of these ranks."""
    mesh: Any = DeviceMesh(device_type, ranks, _init_backend=False)
    mesh._dim_group_names = [group.group_name for group in groups]
    getattr(mesh, "_pg_registry", {}).update({group.group_name: group for group in groups})
    return mesh

"""An auto-parallel compiler for PyTorch.

Names load on first use, so that the command line answers without waiting for torch.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from autopar.base.errors import AutoparError as AutoparError
from autopar.base.errors import CheckpointError as CheckpointError
from autopar.base.errors import InfeasibleError as InfeasibleError
from autopar.base.errors import OptionError as OptionError
from autopar.base.errors import PlanError as PlanError
from autopar.base.errors import RankMismatchError as RankMismatchError
from autopar.base.errors import TraceError as TraceError
from autopar.ir import strategies as strategies

sys.modules[f"{__name__}.strategies"] = strategies  # As with os.path, it can be imported under this name.

# Without this, kernels of several NCCL communicators may start in another order on each rank, and deadlock. NCCL reads
# it once, at its first use, which under a trainer comes before any call of ours.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
    importlib.import_module("autopar.job.rendezvous").separate_attempts()
importlib.import_module("autopar.frontends.trainers.placement").leave_placement_to_us()

_HOMES = {
    "Cluster": "autopar.job.hardware.cluster",
    "Plan": "autopar.plan",
    "ShardingSpec": "autopar.ir.layout.spec",
    "compile": "autopar.frontends.api",
    "solve": "autopar.frontends.api",
    "compare": "autopar.frontends.api",
    "profile": "autopar.frontends.measuring.profiling",
    "ParallelModule": "autopar.runtime.module",
    "init_mesh": "autopar.job.mesh",
    "stop_requested": "autopar.job.preemption",
    "register_rule": "autopar.ops.rules",
    "routed_experts": "autopar.capture.substitutes.experts",
    "distribute_tensor": "autopar.state.tensors.interface",
    "redistribute": "autopar.state.tensors.interface",
    "to_global": "autopar.state.tensors.interface",
    "spec_of": "autopar.state.tensors.interface",
    "shard_rowwise": "autopar.state.tensors.interface",
    "shard_colwise": "autopar.state.tensors.interface",
    "is_sharded": "autopar.state.tensors.interface",
    "from_local": "autopar.state.tensors.interface",
    "shard_with": "autopar.state.tensors.interface",
    "sharded_parameter": "autopar.state.tensors.interface",
    "fill_parameter": "autopar.state.tensors.interface",
    "MixedPrecisionOptimizer": "autopar.state.optim.mixed_precision",
    "init_sharded": "autopar.frontends.construction",
    "save": "autopar.state.checkpoint.saving",
    "full_state_dict": "autopar.state.checkpoint.saving",
    "save_pretrained": "autopar.frontends.integrations.pretrained.export",
    "load": "autopar.frontends.integrations.pretrained.loading",
    "attach": "autopar.frontends.trainers.attach",
    "LightningStrategy": "autopar.frontends.trainers.lightning",
}

if TYPE_CHECKING:
    from autopar.capture.substitutes.experts import routed_experts as routed_experts
    from autopar.frontends.api import compare as compare
    from autopar.frontends.api import compile as compile
    from autopar.frontends.api import solve as solve
    from autopar.frontends.construction import init_sharded as init_sharded
    from autopar.frontends.integrations.pretrained.export import save_pretrained as save_pretrained
    from autopar.frontends.integrations.pretrained.loading import load as load
    from autopar.frontends.measuring.profiling import profile as profile
    from autopar.frontends.trainers.attach import attach as attach
    from autopar.frontends.trainers.lightning import LightningStrategy as LightningStrategy
    from autopar.ir.layout.spec import ShardingSpec as ShardingSpec
    from autopar.job.hardware.cluster import Cluster as Cluster
    from autopar.job.mesh import init_mesh as init_mesh
    from autopar.job.preemption import stop_requested as stop_requested
    from autopar.ops.rules import register_rule as register_rule
    from autopar.plan import Plan as Plan
    from autopar.runtime.module import ParallelModule as ParallelModule
    from autopar.state.checkpoint.saving import full_state_dict as full_state_dict
    from autopar.state.checkpoint.saving import save as save
    from autopar.state.optim.mixed_precision import MixedPrecisionOptimizer as MixedPrecisionOptimizer
    from autopar.state.tensors.interface import distribute_tensor as distribute_tensor
    from autopar.state.tensors.interface import fill_parameter as fill_parameter
    from autopar.state.tensors.interface import from_local as from_local
    from autopar.state.tensors.interface import is_sharded as is_sharded
    from autopar.state.tensors.interface import redistribute as redistribute
    from autopar.state.tensors.interface import shard_colwise as shard_colwise
    from autopar.state.tensors.interface import shard_rowwise as shard_rowwise
    from autopar.state.tensors.interface import shard_with as shard_with
    from autopar.state.tensors.interface import sharded_parameter as sharded_parameter
    from autopar.state.tensors.interface import spec_of as spec_of
    from autopar.state.tensors.interface import to_global as to_global
else:
    __all__ = [*_HOMES, "strategies", *(name for name in globals() if name.endswith("Error"))]
    __all__.remove("LightningStrategy")  # A star import must work without Lightning.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'autopar' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)

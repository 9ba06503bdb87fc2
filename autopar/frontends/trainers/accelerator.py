"""Accelerate's ``Accelerator``, with autopar where it would use DDP."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.base.errors import CheckpointError, OptionError
from autopar.frontends.integrations.pretrained import export, formats
from autopar.frontends.trainers.buffers import BufferSync
from autopar.frontends.trainers.checked_loss import CheckedLoss
from autopar.frontends.trainers.crashes import finish_replacing, replacing
from autopar.frontends.trainers.files import holds_shards, load_mapped, save_whole
from autopar.frontends.trainers.setup import Setup, calls_of
from autopar.frontends.trainers.subclass import insert_base
from autopar.job.mesh import all_ranks
from autopar.runtime.module import ParallelModule
from autopar.state.checkpoint.saving import full_state_dict
from autopar.state.checkpoint.weights import CheckpointRanks
from autopar.state.optim.master_state import carry_masters
from autopar.state.parameters.masters import follow
from autopar.state.parameters.precision import in_model_dtypes

_DATA_PARALLEL = ("NO", "MULTI_CPU", "MULTI_GPU")


def attach_accelerator(accelerator: Any, options: Mapping[str, Any]) -> None:
    if any(next(model.parameters(), None) is not None for model in accelerator._models):
        raise OptionError("This Accelerator has prepared a model already. Call autopar.attach before prepare.")
    take_over(accelerator, options, accelerator.gradient_accumulation_steps)


def take_over(accelerator: Any, options: Mapping[str, Any], accumulation: int) -> None:
    kind, grid = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind not in _DATA_PARALLEL or (grid and grid.total_size != grid.dp_replicate_size):
        raise OptionError(
            f"autopar chooses the parallelism itself, and the trainer is set up for {kind if grid is None else grid}. "
            "Take FSDP, DeepSpeed and parallelism_config out of its arguments and of Accelerate's configuration."
        )
    accelerator.autopar = Setup(
        options,
        precision=accelerator.mixed_precision if accelerator.native_amp else None,
        accumulation=accumulation,
        backend="eager" if accelerator.state.dynamo_plugin.backend.value == "NO" else "inductor",
        autocast=accelerator.autocast,
    )
    if accelerator.native_amp:
        accelerator.autopar.convert_outputs = convert_to_fp32
    accelerator.autopar_models = {}
    insert_base(accelerator, AttachedAccelerator)


class AttachedAccelerator(Accelerator):
    """Compiles the models that it prepares, and saves their shards as whole tensors."""

    autopar: Setup
    autopar_models: dict[int, ParallelModule]
    """By the original's ``id``."""
    checked_losses: list[CheckedLoss] | None = None
    """While a trainer sets a list here, it gets each loss that backward starts from."""
    _saves_shards = False

    def compile_model(self, model: nn.Module, trains: bool) -> ParallelModule:
        model = model.module if isinstance(model, ParallelModule) else model
        if id(model) not in self.autopar_models:
            if "_original_forward" in vars(model):
                model.forward = vars(model).pop("_original_forward")
            compiled = self.autopar.compile(model, self.device, self.num_processes, trains)
            if trains:
                buffers = BufferSync(model, is_wanted=self.ddp_handler is None or self.ddp_handler.broadcast_buffers)
                compiled.register_forward_pre_hook(buffers)
            self.autopar_models[id(model)] = compiled
            self._note_optimizers()
        return self.autopar_models[id(model)]

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode)
        compiled = self.compile_model(model, any(parameter.requires_grad for parameter in model.parameters()))
        if not any(compiled is known for known in self._models):
            self._models.append(compiled)
        return compiled

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        follow(optimizer)
        carry_masters(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        self._note_optimizers()
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.checked_losses is not None:
            self.checked_losses.append(CheckedLoss.of(loss))
        super().backward(loss, **kwargs)

    def _note_optimizers(self) -> None:
        if self._optimizers:
            self.autopar.note_optimizers([model.module for model in self.autopar_models.values()], self._optimizers)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        trained = (m for m in self.autopar_models.values() if any(p.requires_grad for p in m.parameters()))
        model = next(trained, None) if self.autopar.options.get("stats") else None
        super().log(values if model is None else {**values, **self.autopar.logs(model)}, *args, **kwargs)

    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model.module if isinstance(model, ParallelModule) else super().unwrap_model(model, *args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        if objects:
            self.autopar_models = {}
        return super().free_memory(*objects)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self._saves_shards or calls_of(model) is None:
            return super().get_state_dict(model, unwrap)
        return full_state_dict(model)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        if not holds_shards(obj):
            super().save(obj, f, safe_serialization)
        elif safe_serialization or not isinstance(f, str | os.PathLike):
            raise CheckpointError(
                "These tensors are sharded. Pass accelerator.get_state_dict(model), or use save_model."
            )
        else:
            self.save_whole(obj, f)

    def save_whole(self, value: Any, path: str | os.PathLike[str]) -> None:
        on_each_node = self.project_configuration.save_on_each_node
        save_whole(value, path, all_ranks(), self.is_local_main_process if on_each_node else self.is_main_process)

    def save_model(
        self, model: nn.Module, save_directory: Any, max_shard_size: int | str = "10GB", safe_serialization: bool = True
    ) -> None:
        if calls_of(model) is None or not safe_serialization:
            super().save_model(model, save_directory, max_shard_size, safe_serialization)
        else:
            export.write_folder(save_directory, model, formats.accelerate_format, {"max_shard_size": max_shard_size})

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        def write(models: list[nn.Module], weights: list[Any], folder: str) -> None:
            for number, (model, state) in enumerate(zip(models, weights, strict=False)):
                self.save_whole(in_model_dtypes(state, model), _numbered(folder, "pytorch_model.bin", number))
                if self.is_main_process:
                    _numbered(folder, "model.safetensors", number).unlink(missing_ok=True)
            weights.clear()
            for number, optimizer in enumerate(optimizers):
                self.save_whole(optimizer.state_dict(), _numbered(folder, "optimizer.bin", number))

        project = self.project_configuration
        with self._without_optimizers() as optimizers, self.register_save_state_pre_hook(write):
            if project.automatic_checkpoint_naming or project.save_on_each_node or output_dir is None:
                return super().save_state(output_dir, *args, **kwargs)
            with replacing(Path(output_dir)) as place:
                super().save_state(os.fspath(place), *args, **kwargs)
        return Path(output_dir)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        def read(models: list[nn.Module], folder: str) -> None:
            for number, model in enumerate(models):
                file, strict = _numbered(folder, "model.safetensors", number), kwargs.get("strict", True)
                if file.exists():
                    model.load_state_dict(_with_ties(safetensors.torch.load_file(file), model), strict=strict)
                else:
                    model.load_state_dict(load_mapped(_numbered(folder, "pytorch_model.bin", number)), strict=strict)
            models.clear()
            for number, optimizer in enumerate(optimizers):
                optimizer.load_state_dict(load_mapped(_numbered(folder, "optimizer.bin", number)))

        if input_dir is not None:
            finish = functools.partial(finish_replacing, Path(input_dir).expanduser())
            CheckpointRanks(all_ranks()).on_first_rank(f"load {input_dir}", finish)
        with self._without_optimizers() as optimizers, self.register_load_state_pre_hook(read):
            super().load_state(input_dir, *args, **kwargs)

    @contextmanager
    def _without_optimizers(self) -> Iterator[list[Any]]:
        """A hook can take the weights out of Accelerate's hands, but not the optimizers."""
        optimizers: list[Any] = vars(self)["_optimizers"]
        self._optimizers, self._saves_shards = [], True
        try:
            yield optimizers
        finally:
            self._optimizers, self._saves_shards = optimizers, False


def _numbered(folder: str, name: str, number: int) -> Path:
    return Path(folder, name.replace(".", f"_{number}.") if number else name)


def _with_ties(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """A safetensors file has one name for a tied weight."""
    names = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    values = {names[name]: value for name, value in state.items() if name in names}
    return {name: values[identity] for name, identity in names.items() if identity in values} | state

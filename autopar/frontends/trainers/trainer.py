"""The ``Trainer`` of transformers, and so those of TRL, with autopar where it would use DDP."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CellType, MethodType
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from autopar.base.errors import CheckpointError, OptionError
from autopar.frontends.integrations.pretrained.export import save_pretrained
from autopar.frontends.integrations.pretrained.loading import load
from autopar.frontends.trainers.accelerator import take_over
from autopar.frontends.trainers.crashes import last_whole
from autopar.frontends.trainers.files import load_mapped
from autopar.frontends.trainers.setup import calls_of
from autopar.frontends.trainers.subclass import insert_base
from autopar.job.comm import agreement
from autopar.job.mesh import all_ranks
from autopar.job.preemption import protect_loaders
from autopar.runtime.dispatch.redirect import context_of, undirect
from autopar.runtime.module import ParallelModule


def attach_trainer(trainer: Any, options: Mapping[str, Any]) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    if trainer.model_wrapped is not trainer.model and not isinstance(trainer, AttachedTrainer):
        raise OptionError("This Trainer has wrapped its model already. Call autopar.attach before trainer.train().")
    if args.n_gpu > 1:
        raise OptionError(
            f"autopar runs one process for each GPU. Start with `torchrun --nproc-per-node {args.n_gpu}`."
        )
    if args.save_on_each_node:
        raise OptionError("autopar saves from the first rank. Leave save_on_each_node out, and use a shared folder.")
    args.use_liger_kernel = False  # Its kernels cannot be traced or split, and the passes fuse the same calls.
    _move_forward_inside(trainer.model)
    _free_adapted_base(trainer.model)
    take_over(accelerator, options, args.gradient_accumulation_steps)
    insert_base(trainer, AttachedTrainer)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, JITCheckpointCallback):
            insert_base(callback, _AgreedCheckpoint)
            protect_loaders()
    trainer.model = trainer.model_wrapped = accelerator.unwrap_model(trainer.model)
    trainer.place_model_on_device = False
    if trainer.model_init is None:
        accelerator.compile_model(trainer.model, trains=True)
    if isinstance(reference := getattr(trainer, "ref_model", None), nn.Module):
        accelerator.compile_model(reference.requires_grad_(False), trains=False)


def _move_forward_inside(model: nn.Module) -> None:
    """TRL wraps the ``forward`` of the model that it gets. If that is compiled already, its original must have it."""
    if not isinstance(model, ParallelModule) or (wrapper := vars(model).get("forward")) is None:
        return
    own = MethodType(type(model).forward, model)
    cells = [cell for cell in getattr(wrapper, "__closure__", None) or () if cell == CellType(own)]
    if not cells:
        raise OptionError("The compiled model's forward was replaced. Replace that of model.module instead.")
    original = model.module.forward
    for cell in cells:
        cell.cell_contents = getattr(original, "__wrapped__", original)
    is_bound = getattr(wrapper, "__self__", None) is model
    model.module.forward = MethodType(wrapper.__func__, model.module) if is_bound else wrapper
    del vars(model)["forward"]


class _AgreedCheckpoint(JITCheckpointCallback):
    """``enable_jit_checkpoint``: once any rank has had its signal, all save at the end of the same step."""

    trainer: Any

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self.jit_manager
        if manager and agreement.on_any_rank(all_ranks(), "looking for a signal", manager.is_checkpoint_requested):
            control.should_save, control.should_training_stop = False, True
            if args.should_save:  # It also marks the folder as incomplete meanwhile, which is for one rank to do.
                manager.execute_jit_checkpoint()
            else:
                manager.is_checkpoint_requested = False
                self.trainer._save_checkpoint(self.trainer.model, trial=None)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_pre_optimizer_step = on_epoch_end = on_step_begin


def _free_adapted_base(model: nn.Module) -> None:
    """PEFT may have wrapped a model that was compiled in order to load it. Its weights stay sharded."""
    tuner = getattr(model, "base_model", None) if hasattr(type(model), "get_base_model") else None
    if tuner is not None and isinstance(base := getattr(tuner, "model", None), ParallelModule):
        _move_forward_inside(base)
        if context := context_of(base):
            context.hand_over()
        tuner.model = base.module
        for module in base.module.modules():
            undirect(module)


class AttachedTrainer(Trainer):
    """Its checkpoints have the usual files, written and read without a whole model on any rank."""

    args: Any
    state: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _flops_per_token: tuple[Any, int] = (None, 0)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        calls = calls_of(model)
        assert calls is not None
        outputs, calls.shares_count = calls.outputs, self.args.average_tokens_across_devices
        if outputs is None and self._reads_only_the_loss(model):
            calls.outputs = ("loss",)
        is_own_step = getattr(self.training_step, "__func__", None) is AttachedTrainer.training_step
        calls.only_sums_losses = is_own_step and self._reads_only_the_loss(model)
        losses = self.accelerator.checked_losses = []
        try:
            loss = super().training_step(model, *args, **kwargs)
        finally:
            calls.outputs, calls.only_sums_losses, self.accelerator.checked_losses = outputs, False, None
        return next((checked for checked in losses if checked.is_set_to(loss)), loss)

    def _reads_only_the_loss(self, model: nn.Module) -> bool:
        is_stock = getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
        names_outputs = getattr(getattr(model, "config", None), "return_dict", False)
        return is_stock and names_outputs and self.label_smoother is None and self.compute_loss_func is None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self.accelerator.autopar.logs(self.model) if "loss" in logs else {})
        super().log(logs, *args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer counts the parameters at every step, while the device waits. They change only with a new plan."""
        name = getattr(self.model, "main_input_name", "input_ids")
        tokens = inputs.get(name) if isinstance(inputs, Mapping) else None
        plans = getattr(self.model_wrapped, "plans", None)
        if not plans or not isinstance(tokens, torch.Tensor) or not tokens.numel():
            return super().floating_point_ops(inputs)
        if self._flops_per_token[0] is not plans[-1]:
            self._flops_per_token = plans[-1], super().floating_point_ops(inputs) // tokens.numel()
        return self._flops_per_token[1] * tokens.numel()

    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if calls := calls_of(model):
            calls.shares_count = self.args.average_tokens_across_devices
        return super().prediction_step(model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """A search makes a new one for each trial."""
        options = self.accelerator.autopar.options
        super().create_accelerator_and_postprocess()
        take_over(self.accelerator, options, self.args.gradient_accumulation_steps)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """A plan leaves room for every other compiled model, so nothing may keep the last one."""
        self.accelerator.autopar_models.pop(id(self.model), None)
        for holder in (self, self.callback_handler):
            vars(holder).update(model=None, optimizer=None, lr_scheduler=None)
        return super().call_model_init(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank takes part in ``_save``, which some versions of Trainer leave to the first."""
        self._save(self.args.output_dir if output_dir is None else output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        save_pretrained(folder, self.model)
        if self.args.should_save:
            for processor in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
                if processor is not None:
                    processor.save_pretrained(str(folder))
                    break
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            find = partial(last_whole, resume_from_checkpoint, Path(self.args.output_dir))
            resume_from_checkpoint = agreement.on_first_rank(all_ranks(), "resuming", find, CheckpointError)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank has written its file before the first one ends the checkpoint."""
        agreement.everywhere(all_ranks(), "saving", partial(super()._save_rng_state, output_dir), CheckpointError)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.accelerator.save_whole(self.optimizer.state_dict(), Path(output_dir, OPTIMIZER_NAME))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and all(Path(checkpoint, name).is_file() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
            self.optimizer.load_state_dict(load_mapped(Path(checkpoint, OPTIMIZER_NAME)))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if _has_all_weights(resume_from_checkpoint):
            load(resume_from_checkpoint, self.model if model is None else model)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if _has_all_weights(self.state.best_model_checkpoint):
            load(self.state.best_model_checkpoint, self.model)
        else:
            super()._load_best_model()


def _has_all_weights(folder: str) -> bool:
    """Otherwise it holds adapters, which are small."""
    return any(Path(folder).glob("model*.safetensors"))

"""The trainers' ways to save on a signal, and their files when all ranks write them."""

import mmap
import os
import signal
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.frontends.trainers import crashes, files
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.checkpoint import striping
from tests.integrations.tools import OPTIONS, llama, on_job
from tests.ranks import on_ranks
from tests.state.shards import twins


def signal_trainer(folder):
    import transformers

    from tests.integrations.test_trainer import causal_trainer

    class Signals(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            if state.global_step == (2, 1)[dist.get_rank()]:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.25)

    settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    trainer = autopar.attach(causal_trainer(folder, enable_jit_checkpoint=True, **settings), **OPTIONS)
    for callback in trainer.callback_handler.callbacks:
        if manager := getattr(callback, "jit_manager", None):
            manager.kill_wait = 0
    trainer.add_callback(Signals)
    with mock.patch.object(striping, "MIN_BYTES", 0):
        trainer.train()
    dist.barrier()
    assert trainer.state.global_step == 2 and os.listdir(folder) == ["checkpoint-2"]
    assert not (folder / "checkpoint-2" / "checkpoint-is-incomplete.txt").exists()
    whole, resumed = (causal_trainer(folder.with_name(name), **settings) for name in ("whole", "resumed"))
    whole.train()
    resumed.train(str(folder / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_trainer_saves_once_when_ranks_get_the_signal_at_different_steps(tmp_path):
    pytest.importorskip("accelerate")
    on_job(signal_trainer, 2, tmp_path / "run")


def signal_lightning(folder):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def training_step(self, x, index):
            if number := {(1, 0): signal.SIGUSR1, (0, 2): signal.SIGUSR1, (1, 4): signal.SIGTERM}.get(
                (self.global_rank, index)
            ):
                signal.raise_signal(number)
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    rank = str(dist.get_rank())
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    strategy = autopar.LightningStrategy(cluster_environment=SLURMEnvironment(), **OPTIONS)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        callbacks=[pl.callbacks.OnExceptionCheckpoint(folder)],
        **quiet,
    )
    module, requeue = Module(), mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0)
    with requeue as scontrol, pytest.raises(pl.utilities.exceptions.SIGTERMException):
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=2))
    saved = {path.name: torch.load(path, weights_only=False) for path in folder.glob("*.ckpt")}
    assert {name: each["global_step"] for name, each in saved.items()} == {"hpc_ckpt_1.ckpt": 1, "on_exception.ckpt": 3}
    torch.testing.assert_close(saved["on_exception.ckpt"]["state_dict"], autopar.full_state_dict(module))
    return scontrol.call_count


def test_lightning_saves_and_requeues_once_when_one_rank_gets_the_signal_first(tmp_path):
    pytest.importorskip("lightning")
    assert on_job(signal_lightning, 2, tmp_path) == [1, 0]


def crash_trainer(folder):
    """Two ranks are stopped amid their second save, and one rank with twice the rows goes on."""
    from tests.integrations.test_trainer import causal_trainer

    def trainer(name):
        rows = {"per_device_train_batch_size": 4 // dist.get_world_size(), "max_steps": 4, "optim": "adamw_torch"}
        made = causal_trainer(folder / name, save_strategy="steps", save_steps=1, learning_rate=1e-3, **rows)
        return autopar.attach(made, strategy="zero3", cluster=f"cpu:{dist.get_world_size()}")

    def weights_after(name, checkpoint):
        (resumed := trainer(name)).train(resume_from_checkpoint=checkpoint)
        return autopar.full_state_dict(resumed.model)

    if dist.get_world_size() == 1:
        assert crashes.last_whole(str(folder / "run/checkpoint-2"), folder / "run") == str(folder / "run/checkpoint-1")
        return weights_after("run", True)
    doomed = trainer("run")
    doomed._save_scaler = lambda place: place.endswith("-2") and 1 / 0
    with pytest.raises(ZeroDivisionError):
        doomed.train()
    return weights_after("whole", None)


def test_trainer_resumes_on_fewer_ranks_from_before_a_save_that_did_not_finish(tmp_path):
    pytest.importorskip("accelerate")
    expected = on_job(crash_trainer, 2, tmp_path)[0]
    torch.testing.assert_close(on_job(crash_trainer, 1, tmp_path)[0], expected, rtol=1e-4, atol=1e-5)
    (tmp_path / "first" / "checkpoint-1").mkdir(parents=True)
    assert crashes.last_whole(True, tmp_path / "first") is None


def crash_accelerate(folder):
    """Returns the state after each step that has a checkpoint; on one rank, what those hold."""
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    autopar.attach(accelerator, strategy="zero3", cluster=f"cpu:{dist.get_world_size()}")
    model = nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def state():
        return autopar.full_state_dict(model), autopar.full_state_dict(optimizer.optimizer)["state"]

    def step():
        accelerator.backward(model(torch.ones(2, 4)).square().mean())
        optimizer.step()
        return state()

    if dist.get_world_size() == 1:
        return [accelerator.load_state(folder / name) or state() for name in ("early", "late")]
    first = step()
    for name in ("early", "late"):
        accelerator.save_state(folder / name)
    second, replace = step(), Path.replace
    early = mock.patch.object(accelerate.accelerator, "save_accelerator_state", side_effect=ZeroDivisionError)
    late = mock.patch.object(Path, "replace", lambda old, new: replace(old, new) if old.stem != "optimizer" else 1 / 0)
    for name, crash in {"early": early, "late": late}.items():
        with crash, pytest.raises((ZeroDivisionError, autopar.CheckpointError)):
            accelerator.save_state(folder / name)
    return [first, second]


def test_accelerate_resumes_on_fewer_ranks_from_one_step_after_a_crash_amid_its_files(tmp_path):
    pytest.importorskip("accelerate")
    expected = on_job(crash_accelerate, 2, tmp_path)[0]
    torch.testing.assert_close(on_job(crash_accelerate, 1, tmp_path)[0], expected, rtol=0, atol=0)


PAGE_BYTES = 8


def assert_sound_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert all(b"PK\7\10" + each.CRC.to_bytes(4, "little") in path.read_bytes() for each in archive.infolist())


@mock.patch.object(striping, "MIN_BYTES", 0)
@mock.patch.object(mmap, "PAGESIZE", PAGE_BYTES)
def write_together(folder):
    """Returns the bytes that this rank wrote, and the pages with the number of meetings before each."""
    mesh, write, written, pages = autopar.init_mesh((2, 2)), os.pwrite, [], set()
    odd = [torch.ones(5, 3), torch.arange(37.0).bfloat16(), torch.arange(63.0).view(7, 9).half()]
    odd = map(autopar.sharded_parameter, odd, [mesh] * 3, ["S1,R@1", "S01", "R,S0"])
    parameters = nn.ParameterList([*twins(mesh)[0], *odd])
    model = autopar.compile(llama(tie_word_embeddings=True), mesh, strategy="zero3", cluster="cpu:2x2")

    def counted(file, data, offset):
        written.append(len(data))
        own = range(offset // PAGE_BYTES, (offset + len(data) - 1) // PAGE_BYTES + 1)
        pages.update((meetings.call_count, os.fstat(file).st_ino, page) for page in own)
        return write(file, data, offset)

    def lost(file, data, offset):
        return len(data) if dist.get_rank() == 2 else write(file, data, offset)

    def failing(file, data, offset):
        return write(-1 if dist.get_rank() == 1 else file, data, offset)

    for name, pwrite in {"counted": counted, "lost": lost, "failing": failing}.items():
        with (
            mock.patch.object(os, "pwrite", pwrite),
            mock.patch.object(files, "to_global", wraps=files.to_global) as gathers,
            mock.patch.object(agreement, "meet", wraps=agreement.meet) as meetings,
        ):
            value = {"own": [torch.ones(2) for _ in range(1 + dist.get_rank())], "state": parameters.state_dict()}
            files.save_whole(value, folder / name / "state.pt", Comm.of(mesh), dist.get_rank() == 0)
            autopar.save_pretrained(folder / name, model)
        assert (gathers.call_count < len(parameters)) == (name == "counted")
        assert_sound_zip(folder / name / "state.pt")
        expected = {"own": [torch.ones(2)], "state": autopar.full_state_dict(parameters)}
        for maps in (False, True):
            torch.testing.assert_close(torch.load(folder / name / "state.pt", mmap=maps), expected, rtol=0, atol=0)
        found, expected = (
            safetensors.torch.load_file(folder / name / "model.safetensors"),
            autopar.full_state_dict(model),
        )
        assert len(found) == len(expected) - 1 and all(torch.equal(found[key], expected[key]) for key in found)
        assert not list((folder / name).glob(".*"))
    return sum(written), pages


def test_all_ranks_write_a_large_file_but_never_one_page_at_once(tmp_path):
    pytest.importorskip("transformers")
    written, pages = zip(*on_ranks(write_together, 4, tmp_path), strict=True)
    assert max(written) < sum(written) / 2 and min(written) > 0
    assert len(set().union(*pages)) == sum(map(len, pages))
    assert len({page[1:] for own in pages for page in own}) < sum(map(len, pages)), "ranks took turns at some"

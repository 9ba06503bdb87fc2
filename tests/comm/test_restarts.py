"""``torchrun --max-restarts`` keeps its store, with all that earlier attempts left in it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from autopar.job import rendezvous

ROOT = Path(__file__).parents[2]
SCRIPT = """
import os, time, torch, autopar
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import watch

watch.TICK_S, watch.STILL_S = 0.05, 0.1
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
# Hosts count their restarts apart. A rank that is early finds only the last attempt's addresses.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
time.sleep(attempt * rank)
comm = Comm.of(autopar.init_mesh((1, 2)))
total = torch.ones(())
torch.distributed.all_reduce(total, group=comm.mesh.get_group(1))
torch.distributed.all_reduce(total, group=comm.lanes.group("gather", 1))
time.sleep(0.5)  # A rank that stands still looks for the others' failures.
assert comm.exchange([rank]) == [[0], [1]]
if attempt == 0 and rank == 1:
    comm.abandon(MemoryError("no room"))
    os._exit(1)
comm.exchange([0])
open(f"done-{rank}", "w").write(f"{attempt} {total.item()}")
"""
OWN_GROUP = """
import os, time, torch, autopar

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(2 * attempt * (rank == 1))
torch.distributed.init_process_group("gloo")
total = torch.tensor(2.0)
torch.distributed.all_reduce(total, group=autopar.init_mesh((1, 2)).get_group(1))
if attempt == 0:
    os._exit(1)
open(f"done-{rank}", "w").write(f"{attempt} {total.item()}")
"""
LIGHTNING = """
import os, lightning, torch, autopar

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, x):
        if (attempt, self.global_rank, self.global_step) == (0, 1, 1):
            os._exit(1)
        return self.layer(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

strategy = autopar.LightningStrategy(cluster="cpu:2")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=4, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
open(f"done-{trainer.global_rank}", "w").write(f"{attempt} {trainer.global_step:.1f}")
"""
ATTACHED = """
import os, time, accelerate, torch, autopar

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
time.sleep(attempt * int(os.environ["RANK"]))
accelerator = autopar.attach(accelerate.Accelerator(cpu=True), cluster="cpu:2")
accelerator.backward(accelerator.prepare(torch.nn.Linear(2, 1))(torch.ones(3, 2)).sum())
if attempt == 0:
    os._exit(1)
open(f"done-{accelerator.process_index}", "w").write(f"{attempt} {accelerator.reduce(torch.tensor(2.0)).item()}")
"""


@pytest.mark.parametrize(
    "script",
    [SCRIPT, *(pytest.param(each, marks=pytest.mark.slow) for each in (OWN_GROUP, LIGHTNING, ATTACHED))],
    ids=["plain", "own group", "lightning", "accelerate"],
)
def test_a_job_recovers(script, tmp_path):
    (tmp_path / "train.py").write_text(script)
    options = (
        "--nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    settings = {"PYTHONPATH": f"{ROOT}:{ROOT / 'solver'}", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "train.py"]
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings, stdout=log, stderr=log)
    try:
        assert job.wait(200) == 0, (tmp_path / "log").read_text()
    finally:
        job.terminate()
    assert [(tmp_path / f"done-{rank}").read_text() for rank in range(2)] == ["1 4.0"] * 2


def test_ranks_agree_on_a_new_attempt_whatever_earlier_ones_left():
    store = dist.HashStore()
    for expected, count in enumerate((3, 3, 5, 2, 1), 1):
        meetings = [rendezvous.Rendezvous("", store, count, number) for number in reversed(range(count))]
        with ThreadPoolExecutor(count) as pool:
            assert set(pool.map(rendezvous._attempt, meetings, [20] * count)) == {expected}
        store.add("tickets", expected)  # Of ranks that died before their answer.
    with pytest.raises(rendezvous.AutoparError, match="Only 1 of 2 ranks joined"):
        rendezvous._attempt(rendezvous.Rendezvous("", store, 2, 0), 0)

"""A trainer's checkpoint is several files. After a crash amid them, the job resumes from the earlier one or the new."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autopar.job.mesh import all_ranks
from autopar.state.checkpoint.weights import CheckpointRanks

_UNFINISHED, _FINISHED = ".saving", ".saved"


def last_whole(folder: str | bool | None, run: Path) -> str | bool | None:
    """In place of Trainer's ``resume_from_checkpoint``, if that means the run's last one. Its state is written last."""
    found = [each for each in run.glob("checkpoint-*") if each.name.removeprefix("checkpoint-").isdigit()]
    found.sort(key=lambda each: -int(each.name.removeprefix("checkpoint-")))
    if not (found and folder) or (folder is not True and Path(folder).resolve() != found[0].resolve()):
        return folder
    for each in found:
        try:
            json.loads((each / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            logging.getLogger("autopar").warning("The save to %s did not finish. Resuming from before it.", each)
        else:
            return folder if each is found[0] else str(each)
    return None


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Where to write Accelerate's files. Over earlier ones, that is a folder inside, which one rename then commits."""
    ranks, what, unfinished = CheckpointRanks(all_ranks()), f"save to {folder}", folder / _UNFINISHED

    def prepare() -> bool:
        finish_replacing(folder)
        shutil.rmtree(unfinished, ignore_errors=True)
        return any(folder.glob("random_states_*.pkl"))

    def commit() -> None:
        unfinished.rename(folder / _FINISHED)
        finish_replacing(folder)

    if not ranks.on_first_rank(what, prepare):
        yield folder
        return
    yield unfinished
    ranks.on_first_rank(what, commit)


def finish_replacing(folder: Path) -> None:
    finished = folder / _FINISHED
    for file in [each for each in finished.rglob("*") if each.is_file()]:
        target = folder / file.relative_to(finished)
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.match("pytorch_model*.bin"):  # A safetensors file of DDP's would be read in its place.
            target.with_name(f"{file.stem.removeprefix('pytorch_')}.safetensors").unlink(missing_ok=True)
        file.replace(target)
    shutil.rmtree(finished, ignore_errors=True)

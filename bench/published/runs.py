"""A table of published runs."""

from __future__ import annotations

import csv
import math
import re
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

Count = Annotated[int, pydantic.Field(gt=0, le=2**24)]
Whole = Annotated[int, pydantic.Field(ge=0, le=2**24)]
Result = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_AS_TYPED = ("id", "group", "step_s", "peak_memory_gib")
"""In a result, 2,843 could also be a decimal comma."""
_EMPTY = ("", "na", "n/a", "nan", "null", "-")


class TableError(Exception):
    pass


class Run(pydantic.BaseModel, frozen=True):
    """One row: a model, a cluster, a strategy and, where it is known, the result."""

    id: str
    group: str
    """Rows of a group differ only in their strategy, so they can be ranked."""
    system: str
    """The software that ran it."""
    layers: Count
    hidden: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    ffn: Whole
    """The width of the MLP that every token passes, also beside experts."""
    vocab: Count
    mlp: Literal["gated", "gelu"]
    tied: bool
    experts: Whole = 0
    top_k: Whole = 0
    expert_ffn: Whole = 0
    gpu: str
    gpus: Count
    gpus_per_host: Count = 8
    network: str = "unknown"
    """The fabric, and Gbit/s a GPU, as in ``ib-400``."""
    seq_len: Count
    global_batch: Count
    micro_batch: Count
    dp: Count
    zero: Annotated[int, pydantic.Field(ge=0, le=3)]
    tp: Count
    sequence_parallel: bool
    cp: Count
    pp: Count
    virtual_stages: Count
    schedule: str = "none"
    ep: Count
    recompute: Literal["none", "selective", "full"]
    precision: str
    compiled: bool
    step_s: Result | None = None
    peak_memory_gib: Result | None = None
    out_of_memory: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.dp * self.tp * self.cp * self.pp != self.gpus:
            raise ValueError(f"dp * tp * cp * pp is not gpus, {self.gpus}")
        return self

    @property
    def is_hsdp(self) -> bool:
        return "hsdp" in self.system

    @property
    def splits_experts_by_tp(self) -> bool:
        """As well as by ``ep``. The system's name says so."""
        return "etp-eq-tp" in self.system and min(self.experts, self.ep, self.tp) > 1

    @property
    def expert_cuts(self) -> int:
        """Into how many slices an expert is cut, where there are too few for the ranks that one copy of them spans."""
        ranks = self.ep * self.tp
        return ranks // math.gcd(self.experts, ranks) if self.splits_experts_by_tp else 1

    @property
    def microbatches(self) -> int:
        return -(-self.global_batch // (self.dp * self.micro_batch))

    @property
    def network_gbps(self) -> float | None:
        match = re.search(r"[0-9]+(\.[0-9]+)?$", self.network)
        return float(match[0]) if match else None


def read_runs(path: Path) -> list[Run]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except OSError as error:
        raise TableError(f"Cannot read '{path}': {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TableError(f"'{path}' is not UTF-8 text. Save it as CSV in UTF-8.") from None
    start = next(
        (n for n, line in enumerate(lines) if {"group", "system"} <= set(re.split(r"\W+", line.lower()))), None
    )
    if start is None:
        raise TableError(f"No line of '{path}' names the columns: id, group, system and so on.")
    reader = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    header = [re.sub(r"[ -]", "_", name.strip().lower()) for name in next(reader)]
    if missing := [name for name, field in Run.model_fields.items() if field.is_required() and name not in header]:
        raise TableError(f"The header of '{path}' lacks the columns {', '.join(missing)}.")
    if twice := [name for name in Run.model_fields if header.count(name) > 1]:
        raise TableError(f"'{path}' has two columns named {twice[0]}.")
    runs: dict[str, Run] = {}
    for cells in reader:
        if any(map(str.strip, cells)):
            run = _run(header, cells, f"Line {start + reader.line_num} of '{path}'")
            if runs.setdefault(run.id, run) is not run:
                raise TableError(f"Line {start + reader.line_num} of '{path}' repeats the id {run.id!r}.")
    return list(runs.values())


def _run(header: list[str], cells: list[str], place: str) -> Run:
    if any(map(str.strip, cells[len(header) :])):
        raise TableError(f"{place} has {len(cells)} cells, and the header has {len(header)}.")
    given = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
    fields = {name: text if name in _AS_TYPED else _plain(text) for name, text in given.items()}
    try:
        return Run.model_validate({name: text for name, text in fields.items() if text.lower() not in _EMPTY})
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        column = "".join(f", {name} is {given.get(str(name), '')!r}" for name in error["loc"][:1])
        raise TableError(f"{place}{column}: {error['msg']}.") from None


def _plain(text: str) -> str:
    """Spreadsheets write whole numbers as 1.0 or 5,120."""
    is_whole = re.fullmatch(r"[0-9]+\.0+|[1-9][0-9]{0,2}(,[0-9]{3})+", text)
    return text.partition(".")[0].replace(",", "") if is_whole else text.lower()

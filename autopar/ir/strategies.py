"""Values for the ``strategy`` option. Users know this module as ``autopar.strategies``."""

from dataclasses import dataclass, fields

from autopar.base.errors import OptionError, did_you_mean

__all__ = ["manual", "random"]

MANUAL = ("ddp", "zero1", "zero2", "zero3", "hsdp", "tp", "tp+zero3")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


@dataclass(frozen=True)
class RandomStrategy:
    seed: int

    def __str__(self) -> str:
        return f"random({self.seed})"


@dataclass(frozen=True)
class Degrees:
    """An expert's strategy, as ``manual`` describes it."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    zero: int = 0
    microbatches: int = 1
    schedule: str = "1f1b"
    virtual_stages: int = 1
    sequence_parallel: bool = True

    def __str__(self) -> str:
        changed = (f"{f.name}={value}" for f in fields(self) if (value := getattr(self, f.name)) != f.default)
        return f"manual({','.join(changed)})"

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp


def random(seed: int) -> RandomStrategy:
    """A strategy that draws any valid plan, to test with. The same seed draws the same plan."""
    if not isinstance(seed, int):
        raise OptionError(f"The seed of a random strategy is an integer, not {seed!r}.")
    return RandomStrategy(seed)


def manual(
    dp: int = 1,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    zero: int = 0,
    microbatches: int = 1,
    schedule: str = "1f1b",
    virtual_stages: int = 1,
    sequence_parallel: bool = True,
) -> Degrees:
    """The degrees of Megatron and torchtitan. ``tp`` is innermost, ``pp`` outermost, and ``ep`` reuses their ranks."""
    counts = {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep}
    for name, count in {**counts, "microbatches": microbatches, "virtual_stages": virtual_stages}.items():
        if type(count) is not int or count < 1:
            raise OptionError(f"`{name}` of a manual strategy is a whole number from 1 up, not {count!r}.")
    if type(zero) is not int or not 0 <= zero <= 3:
        raise OptionError(f"`zero` of a manual strategy is 0, 1, 2 or 3, not {zero!r}.")
    if not isinstance(sequence_parallel, int) or sequence_parallel not in (0, 1):
        raise OptionError(f"`sequence_parallel` is True or False, not {sequence_parallel!r}.")
    word = str(schedule).strip().lower()
    if word not in SCHEDULES:
        hint = did_you_mean(word, SCHEDULES)
        raise OptionError(f"`schedule` cannot be {schedule!r}.{hint} It takes {', '.join(map(repr, SCHEDULES))}.")
    if (dp * cp * tp) % ep:
        raise OptionError(f"ep={ep} does not divide dp * cp * tp = {dp * cp * tp}, the ranks that it reuses.")
    if virtual_stages > 1 and pp == 1:
        raise OptionError(f"virtual_stages={virtual_stages} needs a pipeline. Pass pp=2 or more.")
    return Degrees(dp, tp, pp, cp, ep, zero, microbatches, word, virtual_stages, bool(sequence_parallel))

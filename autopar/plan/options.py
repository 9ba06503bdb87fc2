"""The options of ``compile`` and ``solve``, checked and in one form."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

from autopar.base.errors import OptionError, did_you_mean
from autopar.base.units import parse_memory
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.strategies import MANUAL, SCHEDULES, Degrees, RandomStrategy, manual
from autopar.job.hardware.cluster import Cluster
from autopar.plan import Plan

_FROM_PLAN = (
    *("batch", "outputs", "precision", "reduce_dtype", "master_weights"),
    *("optimizer_states", "accumulation", "backend", "statistics"),
)
"""The options that default to a given plan's."""
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FLOAT8 = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}
_FLOATS = {**_HALF, "fp32": torch.float32, "fp64": torch.float64}
_MEANT = {"fsdp": "zero3", "fp32": None, "float32": None, "dtype": "precision", "gradient_checkpointing": "recompute"}
"""Other libraries' words, for which the nearest spelling would mislead."""


@dataclass(frozen=True)
class Options:
    batch: Literal["global", "local"] = "global"
    batch_dims: Mapping[str, int | None] | None = None
    outputs: tuple[str, ...] | None = None
    precision: torch.dtype | None = None
    float8: Literal["tensorwise", "rowwise"] | None = None
    """The recipe of ``precision="fp8"`` or ``"fp8-rowwise"``, under which ``precision`` is bf16."""
    reduce_dtype: torch.dtype | None = None
    master_weights: bool = True
    memory: int | None = None
    host_memory: int | None = None
    optimizer_states: float = 2
    accumulation: int = 1
    strategy: str | RandomStrategy | Degrees = "auto"
    shard_param_frac: float | None = None
    recompute: bool | Literal["selective"] | None = None
    """``None`` is ``"auto"``, here and in the options below that have such a value."""
    offload: bool | None = None
    bucket_mb: float | None = None
    pins: Mapping[str, ShardingSpec] = field(default_factory=dict)
    plan: Plan | None = None
    cluster: Cluster | None = None
    backend: Literal["eager", "inductor"] = "eager"
    time_limit: float = 120.0
    microbatches: int | None = None
    statistics: Literal["batch", "microbatch"] = "batch"
    stages: int | None = 1
    schedule: str | None = None
    pad: Mapping[str, float] | None = None
    fallback: Literal["whole", "local"] = "whole"
    balance: bool | None = None
    cuda_graphs: bool | None = None
    tune: int = 0
    cache: bool = True
    searches_mesh: bool = False
    """``mesh="auto"``: the planner picks the mesh's shape."""
    follows_autocast: bool = False
    """A trainer's mixed precision: inputs keep their dtypes, ``precision`` applies only under autocast, and only the
    weights that train have masters."""

    @property
    def deals_rows(self) -> bool:
        """Whether rows may run in another order. Statistics of a micro-batch would then be those of other rows."""
        return self.batch == "local" and self.balance is not False and self.statistics == "batch"

    @property
    def settings(self) -> dict[str, Any]:
        """As a plan records them."""
        plain = ("batch", "master_weights", "optimizer_states", "accumulation", "backend", "statistics")
        steering = ("memory", "host_memory", "shard_param_frac", "recompute", "offload", "bucket_mb", "cuda_graphs")
        dtypes = {name: getattr(self, name) for name in ("precision", "reduce_dtype")}
        return {
            **{name: getattr(self, name) for name in (*plain, *steering)},
            **{name: dtype and str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()},
            **({"precision": "fp8" if self.float8 == "tensorwise" else "fp8-rowwise"} if self.float8 else {}),
            "outputs": None if self.outputs is None else list(self.outputs),
            "pins": {pattern: str(spec) for pattern, spec in self.pins.items()},
        }


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check options as a user wrote them. Case, white space and a byte-order mark in a word do not matter."""
    for name in given:
        if name not in _PARSERS:
            hint = _hint(name.lower(), _PARSERS) or f" The options are {', '.join(_PARSERS)}."
            raise OptionError(f"There is no option {name!r}.{hint}")
    parsed = {name: _PARSERS[name](name, value) for name, value in given.items()}
    if (plan := parsed.get("plan")) is not None:
        planned = {name: plan.settings.get(name) for name in _FROM_PLAN if name not in given}
        parsed.update({name: _PARSERS[name](name, value) for name, value in planned.items() if value is not None})
    if parsed.get("precision") in _FLOAT8:
        parsed.update(precision=torch.bfloat16, float8=_FLOAT8[parsed["precision"]])
    options = Options(**parsed)
    if options.pad and options.batch != "local":
        raise OptionError('`pad` says how to fill inputs that differ among ranks. Pass batch="local" with it.')
    if options.balance and not options.deals_rows:
        raise OptionError('`balance` moves the rows of a local batch. It needs batch="local" and statistics="batch".')
    if options.batch_dims and options.batch != "local":
        raise OptionError('`batch_dims` says where the rows of a local batch are. Pass batch="local" with it.')
    if not options.master_weights and options.precision is None:
        raise OptionError(
            'master_weights=False stores parameters in `precision`, which is not set. Pass precision="bf16" or "fp16".'
        )
    return options


_Parser = Callable[[str, Any], Any]


def _word(text: str) -> str:
    return re.sub(r"[\s\ufeff]", "", text).lower()


def _name(text: str) -> str:
    return text.replace("\ufeff", "").strip()


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _optional(parse: _Parser) -> _Parser:
    return lambda name, value: None if value is None else parse(name, value)


def _hint(word: str, known: Collection[str]) -> str:
    return f" Did you mean {_MEANT[word]!r}?" if word in _MEANT else did_you_mean(word, known)


def _refuse(name: str, value: Any, words: Collection[str], others: str = "") -> OptionError:
    hint = _hint(_word(value), words) if isinstance(value, str) else ""
    return OptionError(f"`{name}` cannot be {value!r}.{hint} It takes {', '.join(map(repr, words))}{others}.")


def _one_of(*words: str, others: str = "") -> _Parser:
    def parse(name: str, value: Any) -> str:
        if not isinstance(value, str) or _word(value) not in words:
            raise _refuse(name, value, words, others)
        return _word(value)

    return parse


def _dtype(choices: Mapping[str, Any]) -> _Parser:
    def parse(name: str, value: Any) -> Any:
        for word, dtype in choices.items():
            if _word(str(value)).removeprefix("torch.") in (word, str(dtype).removeprefix("torch.")):
                return dtype
        raise _refuse(name, value, choices, ", or None")

    return parse


def _number(kind: Callable[[Any], Any], wanted: str, holds: Callable[[Any], bool]) -> _Parser:
    def parse(name: str, value: Any) -> Any:
        if not _is_number(value) or not holds(value) or (kind is int and value % 1 != 0):
            raise OptionError(f"`{name}` is {wanted}, not {value!r}.")
        return kind(value)

    return parse


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"`{name}` is True or False, not {value!r}.")
    return value


def _flag_or_auto(*words: str) -> _Parser:
    parse = _or_auto(_one_of("auto", *words, others=", True or False"))
    return lambda name, value: value if value is None or isinstance(value, bool) else parse(name, value)


def _mapping(wanted: str, holds: Callable[[Any], bool]) -> _Parser:
    def parse(name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) and holds(value[key]) for key in value):
            raise OptionError(f"`{name}` maps {wanted}, not {value!r}.")
        return {_name(key): entry for key, entry in value.items()}

    return parse


_pad = _mapping(
    'an input\'s name to the number that fills it, such as {"tokens": 0, "labels": -100}',
    lambda fill: isinstance(fill, numbers.Real),
)
_batch_dims = _mapping(
    'an input\'s name to the dimension that holds its rows, or to None, such as {"x": 1, "mask": None}',
    lambda dim: dim is None or type(dim) is int,
)


def _pins(name: str, value: Any) -> dict[str, ShardingSpec]:
    parse = _mapping('patterns of parameter names to layouts, such as {"*.up_proj.weight": "S0,R"}', lambda _: True)
    return {} if value is None else {key: ShardingSpec.parse(spec) for key, spec in parse(name, value).items()}


def _strategy(name: str, value: Any) -> str | RandomStrategy | Degrees:
    if isinstance(value, RandomStrategy | Degrees):
        return value
    if isinstance(value, str) and (match := re.fullmatch(r"random\((-?[0-9]{1,20})\)", _word(value))):
        return RandomStrategy(int(match[1]))
    if isinstance(value, str) and (match := re.fullmatch(r"manual\((.*)\)", _word(value))):
        return _degrees(match[1], value)
    return _one_of("auto", *MANUAL, others=", or autopar.strategies.manual(...) or random(seed)")(name, value)


def _degrees(text: str, typed: str) -> Degrees:
    known, given = [entry.name for entry in fields(Degrees)], dict[str, Any]()
    for entry in filter(None, text.split(",")):
        key, equals, word = entry.partition("=")
        if not equals or key not in known or key in given:
            problem = f"{key} is given twice." if key in given else f"{entry!r} is no degree.{did_you_mean(key, known)}"
            raise OptionError(f"Cannot read the strategy {typed!r}: {problem} Write it as 'manual(dp=8,tp=4,zero=1)'.")
        word = word.strip("'\"")
        given[key] = int(word) if re.fullmatch(r"[0-9]{1,9}", word) else {"true": True, "false": False}.get(word, word)
    return manual(**given)


def _or_auto(parse: _Parser) -> _Parser:
    return lambda name, value: None if isinstance(value, str) and _word(value) == "auto" else parse(name, value)


def _outputs(name: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str | int) else value
    is_list = isinstance(names, Collection) and not isinstance(names, Mapping | bytes) and len(names) > 0
    if not is_list or not all(type(entry) in (str, int) for entry in names):
        raise OptionError(f'`{name}` lists the entries of the output to return, such as ["loss"], not {value!r}.')
    return tuple(sorted({_name(str(entry)) for entry in names}))


def _plan(name: str, value: Any) -> Plan:
    if isinstance(value, str | os.PathLike):
        return Plan.load(value)
    if not isinstance(value, Plan):
        raise OptionError(f"`{name}` is a Plan or the path of a saved one, not {type(value).__name__}.")
    return value


def parse_clusters(name: str, value: Any) -> list[Cluster]:
    """A ``Cluster``, the path of a saved one, or text such as ``"h100:8x8"``; ``"h100:64"`` means several shapes."""
    if isinstance(value, str | os.PathLike):
        return Cluster.parse(value)
    if isinstance(value, list) and value and all(isinstance(entry, Cluster) for entry in value):
        return value
    if not isinstance(value, Cluster):
        raise OptionError(
            f'`{name}` is a Cluster, the path of a saved one or text such as "h100:8x8", not {type(value).__name__}.'
        )
    return [value]


_PARSERS: dict[str, _Parser] = {
    "batch": _one_of("global", "local"),
    "batch_dims": _optional(_batch_dims),
    "outputs": _optional(_outputs),
    "precision": _optional(_dtype(_HALF | {word: word for word in _FLOAT8})),
    "reduce_dtype": _optional(_dtype(_FLOATS)),
    "master_weights": _flag,
    "memory": _optional(lambda name, value: parse_memory(value)),
    "host_memory": _optional(lambda name, value: parse_memory(value, name)),
    "optimizer_states": _number(
        lambda n: float(n) if n % 1 else int(n),
        "a number from 0 (SGD) up; Adam has 2, and 0.5 in 8 bits",
        lambda n: 0 <= n < math.inf,
    ),
    "accumulation": _number(int, "a whole number from 1 up", lambda n: n >= 1),
    "strategy": _strategy,
    "shard_param_frac": _optional(_number(float, "a number from 0 to 1, or None", lambda n: 0 <= n <= 1)),
    "recompute": _flag_or_auto("selective"),
    "offload": _flag_or_auto(),
    "bucket_mb": _optional(_number(float, "a positive number, or None", lambda n: 0 < n < math.inf)),
    "pins": _pins,
    "plan": _optional(_plan),
    "cluster": _optional(lambda name, value: parse_clusters(name, value)[0]),
    "backend": _one_of("eager", "inductor"),
    "time_limit": _number(float, "a positive number of seconds", lambda n: n > 0),
    "microbatches": _or_auto(_number(int, 'a whole number from 1 up, or "auto"', lambda n: n >= 1)),
    "statistics": _one_of("batch", "microbatch"),
    "stages": _or_auto(_number(int, 'a whole number from 1 up, or "auto"', lambda n: n >= 1)),
    "schedule": _or_auto(_one_of(*SCHEDULES, others=" or 'auto'")),
    "pad": _optional(_pad),
    "fallback": _one_of("whole", "local"),
    "balance": _flag_or_auto(),
    "cuda_graphs": _flag_or_auto(),
    "tune": _number(int, "the number of plans to time, from 0 up", lambda n: 0 <= n < math.inf),
    "cache": _flag,
}

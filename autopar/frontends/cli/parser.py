"""The command line's arguments. Nothing here imports torch, so that help is immediate."""

from __future__ import annotations

import argparse
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any, NoReturn

from autopar.base.errors import OptionError, did_you_mean
from autopar.base.units import parse_amount, parse_count, parse_shape
from autopar.ir.strategies import MANUAL, SCHEDULES

_EXAMPLES = {
    "": """autopar demo
        autopar plan openai-community/gpt2 --cluster h100:8 --precision bf16
        autopar compare ./llama/config.json --cluster h100:64 --precision bf16
        autopar fit Qwen/Qwen3-32B --cluster h100 --seq 8192 --batch 512
        autopar check my_model:build --ranks 2""",
    "demo": """autopar demo
        autopar demo --ranks 4 --html demo.html""",
    "plan": """autopar plan ./llama --cluster h100:8x8 --seq 4096 --precision bf16
        autopar plan ./llama --cluster h100:64 --memory 70GiB --html plan.html
        autopar plan my_model:build --cluster cluster.json --out plan.json
        autopar plan ./llama --cluster a100:8 --pin '*.up_proj.weight=S0,R'""",
    "compare": """autopar compare ./llama --cluster h100:8x8 --seq 4096 --precision bf16
        autopar compare google-t5/t5-small --cluster a100:8 --batch 256 --json
        torchrun --nproc-per-node 8 -m autopar compare ./llama --measure""",
    "fit": """autopar fit ./llama --cluster h100 --seq 8192 --batch 512 --tokens 1T --price 2.5
        autopar fit ./llama --cluster h100:64 --seq 8192
        autopar fit ./llama --cluster h100:64 --batch 64 --html fit.html""",
    "show": """autopar show plan.json --html plan.html
        autopar show plan.json --explain mlp.up_proj
        autopar show plan.json --diff other.json""",
    "check": """autopar check my_model:build
        autopar check models/net.py:build --mesh 2x2 --strategy tp --local
        autopar check ./llama --set num_hidden_layers=2 --ranks 3""",
    "calibrate": """torchrun --nproc-per-node 8 -m autopar calibrate --out cluster.json
        autopar plan ./llama --cluster cluster.json""",
}
_COMMANDS = {
    "demo": "train a small GPT on local ranks, beside one process, and show the plan",
    "plan": "plan a model for a cluster, without GPUs or weights",
    "compare": "set the solver's plan beside each manual strategy",
    "fit": "find how many devices a job needs, or the largest batch or sequence",
    "show": "print a saved plan",
    "check": "train your model on local ranks and compare it with one process",
    "calibrate": "measure kernels and collectives on the real mesh, under torchrun",
}
_STRATEGIES = f"auto, {', '.join(MANUAL)}, 'manual(dp=8,tp=4,pp=2,zero=1,microbatches=16)' or 'random(SEED)'"
_PRESETS = "a100, a100-40gb, h100, h200, b200, gb200, a10g, l4, l40s, a6000, rtx3090, rtx4090, rtx5090 or cpu"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"autopar: error: {message}\nSee `{self.prog} --help`.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], self._option_string_actions) * unknown[0].startswith("-")
            self.error(f"unknown argument {unknown[0]!r}.{hint}")
        return parsed, unknown

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed = super().parse_args(args, namespace)
        if parsed.command in ("plan", "compare") and not (parsed.cluster or runs_plans(parsed)):
            self.prog += f" {parsed.command}"
            self.error("the following arguments are required: --cluster")
        return parsed

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.dest == "command" and value not in _COMMANDS:
            self.error(f"there is no command {value!r}.{did_you_mean(value, _COMMANDS)}")
        super()._check_value(action, value)


def runs_plans(args: argparse.Namespace) -> bool:
    return bool(args.tune or getattr(args, "measure", False))


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="autopar", **_help("", "An auto-parallel compiler for PyTorch."))
    parser.add_argument("--version", action="version", version=f"autopar {_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=about, **_help(name, f"{about[0].upper()}{about[1:]}."))
        for name, about in _COMMANDS.items()
    }
    for name in ("plan", "compare", "fit", "check"):
        _add_model(commands[name], is_small=name == "check")
    for name in ("plan", "compare"):
        _add_planning(commands[name])
    commands["plan"].add_argument("--strategy", help=f"{_STRATEGIES} (default: auto)")
    commands["plan"].add_argument("--no-rivals", action="store_true", help="leave manual strategies out of --html")
    commands["compare"].add_argument("--measure", action="store_true", help="run each strategy, under torchrun")
    _add_fitting(commands["fit"])
    _add_training(commands["demo"], steps=20)
    _add_check(commands["check"])
    commands["show"].add_argument("plan", metavar="PLAN", help="a file from --out or plan.save")
    only = commands["show"].add_mutually_exclusive_group()
    only.add_argument("--explain", metavar="NAME", help="print a parameter's or a module's alternatives")
    only.add_argument("--diff", metavar="OTHER", help="print what changes from PLAN to another saved plan")
    commands["calibrate"].add_argument("--out", metavar="FILE", help="save the measured cluster as JSON")
    commands["calibrate"].add_argument("--mesh", type=_mesh, metavar="SHAPE", help="default: hosts x devices per host")
    for name in ("demo", "plan", "compare", "show"):
        commands[name].add_argument("--html", metavar="FILE", help="write the plan as one self-contained page")
    for name in ("plan", "compare", "fit", "check"):
        _add_options(commands[name])
    for command in commands.values():
        output = command.add_argument_group("output")
        output.add_argument("--json", action="store_true", help="print the result as JSON")
        output.add_argument("-q", "--quiet", action="store_true", help="print no progress on stderr")
        output.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _help(name: str, description: str) -> dict[str, Any]:
    examples = "\n".join(f"  {line.strip()}" for line in _EXAMPLES[name].splitlines())
    formatter = argparse.RawDescriptionHelpFormatter
    return {"description": description, "epilog": f"examples:\n{examples}", "formatter_class": formatter}


def _add_model(parser: argparse.ArgumentParser, is_small: bool) -> None:
    parser.usage = f"%(prog)s MODEL{'' if is_small else ' --cluster CLUSTER'} [options]"
    add = parser.add_argument_group("model").add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name, folder or config.json; or module:function or file.py:function, "
        "which returns (model, example_inputs)",
    )
    add("--batch", type=_count(), help=f"rows on all ranks together (default: {2 if is_small else 1} per rank)")
    add("--seq", type=_count(), help=f"tokens in a row (default: {16 if is_small else 1024}, or the model's limit)")
    add("--size", type=_size, help="of a picture, such as 448x448, or 0 for none; a denoiser's latent: 21x60x104")
    add("--fill", type=_share, metavar="SHARE", help="of the tokens that are real, such as 0.4 (default: no padding)")
    add("--set", action="append", default=[], type=_pair, metavar="KEY=VALUE", help="change an entry of the config")
    add("--lora", type=_count(2**16), metavar="RANK", help="freeze it, and train adapters on its linear layers")
    if not is_small:
        add("--quantize", choices=("nf4", "int8"), help="with --lora: price those layers as bitsandbytes stores them")


def _add_planning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster",
        help=f"{_PRESETS}, with a mesh shape (h100:8x8) or a device count (h100:64, which searches the shapes); "
        "or a file from `autopar calibrate`. With --measure or --tune the default is the job's own ranks",
    )
    _add_network(parser)
    parser.add_argument(
        "--mesh", type=_mesh_or_auto, metavar="SHAPE", help="the cluster's hardware on exactly this mesh, or auto"
    )
    parser.add_argument("--out", metavar="FILE", help="save the plan as JSON")


def _add_fitting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cluster",
        required=True,
        help=f"{_PRESETS}: alone, to find the number of devices; with a count (h100:64), or a file from `autopar "
        "calibrate`, to find the largest of --batch and --seq that is left out",
    )
    _add_network(parser)
    add("--tokens", type=_amount, metavar="COUNT", help="of the whole training, such as 300B or 1T, for its days")
    add("--price", type=_amount, help="of a device for an hour, for the training's cost")
    add("--html", metavar="FILE", help="plot the sizes on one self-contained page")
    parser.description = f"{parser.description}\nThe defaults here are --precision bf16 --stages auto --offload no."


def _add_network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--network-gbps", type=_amount, metavar="GBPS", help="each device's link to other hosts")


def _add_training(parser: argparse.ArgumentParser, steps: int) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ranks", type=_count(64), metavar="N", help="local CPU ranks (default: 2)")
    where.add_argument("--mesh", type=_mesh, metavar="SHAPE", help="their mesh, such as 2x2")
    parser.add_argument("--steps", type=_count(), default=steps, metavar="N", help=f"steps of SGD (default: {steps})")


def _add_check(parser: argparse.ArgumentParser) -> None:
    _add_training(parser, steps=4)
    add = parser.add_argument
    add("--strategy", action="append", help=f"{_STRATEGIES}; may be repeated (default: auto, then zero3)")
    add("--plan", metavar="FILE", help="run this saved plan")
    add("--lr", type=float, default=0.01, help="the learning rate (default: 0.01)")
    add("--tolerance", type=float, help="the relative error allowed (default: 2e-4, or 0.1 with --precision)")


def _add_options(parser: argparse.ArgumentParser) -> None:
    group, names = parser.add_argument_group("options of autopar.compile"), list[str]()
    parser.set_defaults(option_names=names)

    def add(flag: str, **settings: Any) -> None:
        names.append(group.add_argument(flag, **settings).dest)

    add("--memory", metavar="SIZE", help="the peak allowed per rank, such as 70GiB (default: the device's)")
    add("--host-memory", metavar="SIZE", help="what a rank may keep on its host (default: its share)")
    add("--precision", metavar="DTYPE", help="bf16, fp16, fp8 or fp8-rowwise (default: the model's dtypes)")
    add("--reduce-dtype", metavar="DTYPE", help="of gradient reductions (default: fp32)")
    add("--no-master-weights", action="store_true", help="store parameters in --precision")
    add("--optimizer-states", type=float, metavar="N", help="state over the masters' size (default: 2, as in Adam)")
    add("--accumulation", type=int, metavar="N", help="calls per optimizer step (default: 1)")
    add("--recompute", type=_recompute, metavar="WHEN", help="auto, yes, selective or no (default: auto)")
    add("--offload", type=_switch, metavar="WHEN", help="auto, yes or no: use host memory (default: auto)")
    add("--shard-param-frac", type=float, metavar="SHARE", help="0 (ZeRO-2) to 1 (ZeRO-3) (default: solved)")
    add("--bucket-mb", type=float, metavar="MB", help="the size of fused collectives (default: searched)")
    add("--pin", action="append", default=[], type=_pair, metavar="PATTERN=LAYOUT", help="fix layouts in use")
    add("--outputs", metavar="NAMES", help="such as loss,logits, or all (default: all; to plan Hugging Face, loss)")
    add("--local", action="store_true", help='each rank passes its own rows, as with batch="local"')
    add("--batch-dim", action="append", type=_dimension, metavar="INPUT=DIM", help="with --local: its rows, or none")
    add("--pad", action="append", type=_filling, metavar="INPUT=VALUE", help="with --local: fill unequal inputs")
    add("--fallback", metavar="WHERE", help="whole or local: the rows that untraced Python sees (default: whole)")
    add("--balance", type=_switch, metavar="WHEN", help="auto, yes or no: with --local, deal rows out (default: auto)")
    add("--stages", type=_count_or_auto, metavar="N", help="pipeline stages, or auto (default: 1)")
    add("--microbatches", type=_count_or_auto, metavar="N", help="pieces of a call's rows (default: auto)")
    add("--schedule", metavar="NAME", help=f"auto, {', '.join(SCHEDULES)} (default: auto)")
    add("--statistics", metavar="OVER", help="batch, or microbatch, which changes results (default: batch)")
    add("--cuda-graphs", type=_switch, metavar="WHEN", help="auto, yes or no: replay compute (default: auto)")
    add("--backend", help="eager or inductor (default: eager)")
    add("--tune", type=int, metavar="N", help="time up to N plans on the job's ranks, and keep the fastest")
    add("--cache", action=argparse.BooleanOptionalAction, help="keep plans for the next start (default: yes)")
    add("--time-limit", type=float, metavar="SECONDS", help="then the best plan so far (default: 120)")


def _count(most: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        count = parse_count(text)
        if count is None or not 1 <= count <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")
        return count

    return parse


def _count_or_auto(text: str) -> int | str:
    return "auto" if text.strip().lower() == "auto" else _count()(text)


def _amount(text: str) -> float:
    if not (amount := parse_amount(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 2.5, 100, 300B or 1.4e12")
    return amount


def _share(text: str) -> float:
    if not 0 < (share := parse_amount(text) or 0) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.4")
    return share


def _mesh_or_auto(text: str) -> tuple[int, ...] | str:
    return "auto" if text.strip().lower() == "auto" else _mesh(text)


def _size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"0|[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){1,2}", text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, FRAMESxHEIGHTxWIDTH or 0")
    return tuple(map(int, text.lower().split("x")))


def _mesh(text: str) -> tuple[int, ...]:
    try:
        sizes = parse_shape(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not sizes or len(sizes) > 3 or 0 in sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh shape of 1 to 3 axes, such as 4 or 2x4")
    return sizes


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name, then '=', then a value")
    return key.strip(), value.strip()


def _dimension(text: str) -> tuple[str, int | None]:
    name, value = _pair(text)
    if not re.fullmatch(r"-?[0-9]{1,3}|none", value.lower()):
        raise argparse.ArgumentTypeError(f"{value!r} is not the number of a dimension, or none")
    return name, None if value.lower() == "none" else int(value)


def _filling(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    try:
        return name, int(value) if re.fullmatch(r"-?[0-9]+", value) else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number to fill {name} with") from None


def _recompute(text: str) -> bool | str:
    try:
        return "selective" if text.strip().lower() == "selective" else _switch(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, yes, selective or no") from None


def _switch(text: str) -> bool | str:
    words: dict[str, bool | str] = {"auto": "auto", "yes": True, "true": True, "no": False, "false": False}
    if text.strip().lower() not in words:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, yes or no")
    return words[text.strip().lower()]


def _version() -> str:
    try:
        return importlib.metadata.version("autopar")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"

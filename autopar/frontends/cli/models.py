"""From the arguments to a model, its inputs and the options of ``compile``."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from autopar.base.errors import AutoparError, OptionError, did_you_mean
from autopar.frontends.cli.adapters import AdaptedSource
from autopar.frontends.cli.configs import read_entries
from autopar.frontends.cli.console import logger
from autopar.frontends.cli.source import Loaded
from autopar.plan.options import parse_options


def compile_options(args: argparse.Namespace, **more: Any) -> dict[str, Any]:
    """The options that were given, checked before any long work starts."""
    options = {name: getattr(args, name) for name in args.option_names} | more
    for flag, name in (("pin", "pins"), ("pad", "pad"), ("batch_dim", "batch_dims")):
        options[name] = dict(options.pop(flag) or ()) or None
    options["batch"] = "local" if options.pop("local") else None
    options["master_weights"] = False if options.pop("no_master_weights") else None
    options["outputs"] = args.outputs.split(",") if args.outputs and args.outputs.strip().lower() != "all" else None
    if str(args.precision).strip().lower() in ("fp32", "float32"):
        options["precision"] = None
    options = {name: value for name, value in options.items() if value is not None}
    parse_options(options)
    return options


def function_source(args: argparse.Namespace) -> FunctionSource | None:
    """What MODEL names, if it has the form ``module:function`` or ``file.py:function``."""
    match = re.fullmatch(r"(.+\.py|[\w.]+)\s*:\s*([\w.]+)(?:\(\))?", args.model.strip())
    if not match or os.path.exists(args.model):
        if args.model.strip().endswith(".py"):
            raise OptionError(f"Name the function that returns (model, example_inputs), as in {args.model}:build.")
        return None
    if args.set:
        raise OptionError(f"--set changes a Hugging Face config, and {args.model} is a function. Leave it out.")
    if args.fill:
        raise OptionError(f"--fill pads a config's inputs, and {args.model} is a function. Have it return a real mask.")
    sizes = {name: getattr(args, name) for name in ("batch", "seq", "size") if getattr(args, name)}
    return FunctionSource(match[1], match[2], sizes)


def model_source(args: argparse.Namespace, rows: int, seq: int, *, on_meta: bool) -> Callable[[], Loaded]:
    """A function, fit for pickling, that builds MODEL. ``rows`` and ``seq`` are the defaults of --batch and --seq."""
    source = function_source(args) or _config_source(args, rows, seq, on_meta)
    quantize = getattr(args, "quantize", None)
    if quantize and not args.lora:
        raise OptionError("--quantize is for the frozen base under adapters. Add --lora RANK.")
    # A config has no weights of its own, and a base that is never updated is loaded in the dtype that it computes in.
    is_planned = args.lora and on_meta and not isinstance(source, FunctionSource)
    dtype = parse_options(compile_options(args)).precision if is_planned else None
    return AdaptedSource(source, args.lora, dtype, quantize) if args.lora else source


def _config_source(args: argparse.Namespace, rows: int, seq: int, on_meta: bool) -> Callable[[], Loaded]:
    entries = read_entries(args.model)
    library = "diffusers" if "_class_name" in entries and "model_type" not in entries else "transformers"
    if importlib.util.find_spec(library) is None:
        raise OptionError(f"The config of {args.model!r} needs {library}. Install it with `pip install {library}`.")
    if library == "diffusers":
        if args.fill:
            raise OptionError("--fill is for models of text, and this is a denoiser. Leave it out.")
        from autopar.frontends.cli.diffusion import DenoiserSource, read_denoiser

        prompt = args.seq or (None if on_meta else seq)
        return DenoiserSource(*read_denoiser(entries, dict(args.set)), args.batch or rows, prompt, args.size, on_meta)
    from autopar.frontends.cli import huggingface

    config = huggingface.read_config(args.model, dict(args.set))
    length = huggingface.row_length(config, args.seq, seq)
    return huggingface.ConfigSource(config, args.batch or rows, length, on_meta, args.size, args.fill)


@dataclass(frozen=True)
class FunctionSource:
    module_name: str
    function_name: str
    sizes: Mapping[str, Any]
    """--batch, --seq and --size, passed on if the function has parameters of these names."""

    def __call__(self) -> Loaded:
        function, label = self._function(), f"{self.module_name}:{self.function_name}"
        parameters = inspect.signature(function).parameters
        if ignored := [name for name in self.sizes if name not in parameters]:
            logger.warning("%s has no parameter %r, so --%s has no effect.", label, ignored[0], ignored[0])
        with _blame(f"Calling {label}"):
            result = function(**{name: size for name, size in self.sizes.items() if name in parameters})
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], nn.Module)):
            raise OptionError(
                f"{label} returned a {type(result).__name__}. It must return (model, example_inputs): an nn.Module, "
                "and a tuple (positional) or a dict (keywords)."
            )
        module, inputs = result
        if callable(inputs):
            return Loaded(module, inputs)
        return Loaded(module, lambda step: (inputs,) if isinstance(inputs, torch.Tensor) else inputs)

    def _function(self) -> Callable[..., Any]:
        found: Any = self._module()
        for name in self.function_name.split("."):
            if not hasattr(found, name):
                raise OptionError(f"{self.module_name} has no function {name!r}.{did_you_mean(name, dir(found))}")
            found = getattr(found, name)
        if not callable(found):
            raise OptionError(f"{self.function_name} in {self.module_name} is not a function.")
        return found

    def _module(self) -> ModuleType:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        if self.module_name.endswith(".py"):
            return _import_file(Path(self.module_name).expanduser().resolve())
        top = self.module_name.partition(".")[0]
        if not top or (top not in sys.modules and importlib.util.find_spec(top) is None):
            raise OptionError(
                f"There is no module {self.module_name!r} in the current folder or on Python's path. "
                f"Run autopar in its folder, or give its file, as in path/to/model.py:{self.function_name}."
            )
        with _blame(f"Importing {self.module_name}"):
            return importlib.import_module(self.module_name)


def _import_file(path: Path) -> ModuleType:
    """Runs the file once, with its folder on the path, as ``python file.py`` would."""
    if not path.is_file():
        raise OptionError(f"There is no file '{path}'. Check the path.")
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        with _blame(f"Importing {path.name}"):
            spec.loader.exec_module(module)
    return sys.modules[name]


@contextlib.contextmanager
def _blame(action: str) -> Iterator[None]:
    """Turns an error in the user's code into one line with its place."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename != __file__ and not re.search(r"site-packages|^<", f.filename)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise AutoparError(f"{action} failed{place}: {type(error).__name__}: {error}") from error

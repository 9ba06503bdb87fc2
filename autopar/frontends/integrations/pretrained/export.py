"""``save_pretrained``: a sharded model's whole weights, in a folder that ``from_pretrained`` opens."""

from __future__ import annotations

import functools
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.base.errors import CheckpointError
from autopar.frontends.integrations.pretrained import formats
from autopar.frontends.integrations.pretrained.plain import as_plain
from autopar.frontends.integrations.quantized.layers import packed_layers, unpacked
from autopar.state.checkpoint import folder
from autopar.state.checkpoint.files import FileTensor, blocks_of, lay_out
from autopar.state.checkpoint.saving import checked_path, gathered
from autopar.state.checkpoint.striping import Stripe, is_worthwhile, write_stripes
from autopar.state.checkpoint.weights import ModelTensors

_WEIGHT_FILE = re.compile(r"(\w*model(?:\.\w+)?)(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


def save_pretrained(path: str | os.PathLike[str], model: nn.Module, **options: Any) -> None:
    """Write a folder that Hugging Face's ``from_pretrained`` opens. Every rank calls this.

    ``options`` are those of the model's own ``save_pretrained``. A model without one gets a ``model.safetensors``.
    """
    write_folder(path, model, formats.format_of, options)


def redirect_saving(model: nn.Module) -> None:
    """The libraries' own ``save_pretrained`` cannot write shards, so the model and its children get ours."""
    for module in model.modules():
        if callable(own := getattr(type(module), "save_pretrained", None)) and any(True for _ in module.parameters()):
            vars(module)["save_pretrained"] = MethodType(_in_place_of(own), module)


@functools.cache
def _in_place_of(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # With a plain state dict, one rank alone may call it.
        state = kwargs.get("state_dict")
        if state and not any(isinstance(value, DTensor) for value in state.values()):
            with formats.in_own_dtypes(module):
                return own(module, *args, **kwargs)
        named = inspect.signature(MethodType(own, module)).bind(*args, **kwargs).arguments
        path, options = named.pop(next(iter(named))), named.pop("kwargs", {}) | named
        for name in ("state_dict", "is_main_process", "save_function"):
            options.pop(name, None)
        return save_pretrained(path, module, **options)

    return method


def write_folder(
    path: Any, model: nn.Module, format_of: Callable[..., formats.Format | None], options: dict[str, Any]
) -> None:
    target, weights, what = checked_path(path), ModelTensors(model), f"export to {path}"
    weights.check_filled()
    module, state = weights.module, weights.module.state_dict(keep_vars=True)
    form = weights.on_each_rank(what, lambda: format_of(module, state, options))
    with ExitStack() as stack:
        staging = Path(weights.on_first_rank(what, lambda: stack.enter_context(_staging(target))))
        if form is None:
            names = weights.on_first_rank(what, lambda: formats.saved_names(module, state, options))
            wholes = gathered({name: state[name] for name in names}, keep=weights.index == 0)
            by_id = {id(state[name]): whole for name, whole in wholes.items()}
            weights.on_first_rank(what, lambda: _save_with_own_method(module, by_id, staging, options))
        else:
            _stream(weights, state, form, staging, what)
        weights.on_first_rank(what, lambda: _publish(staging, target))
        weights.on_first_rank(what, stack.close)


def _stream(weights: ModelTensors, state: dict[str, Any], form: formats.Format, staging: Path, what: str) -> None:
    """A rank holds one group of tensors at a time. For a large model all ranks write, and otherwise the first."""

    def prepare() -> dict[str, FileTensor]:
        form.write_rest(staging)
        files = [lay_out(staging.absolute() / name, blanks, form.metadata) for name, blanks in form.files.items()]
        return {key: place for file in files for key, place in file.items()}

    def stripes(group: dict[str, Tensor]) -> Iterator[Stripe]:
        if group:
            for key, tensor in form.convert(group).items():
                assert (tensor.shape, tensor.dtype) == (places[key].shape, places[key].dtype)
                yield Stripe(places[key].path, places[key].offset, blocks_of(tensor))
        group.clear()

    def rounds(writers: int) -> Iterator[Callable[[], Iterator[Stripe]]]:
        """In each, as many groups go to a rank each as there are writers."""
        for first in range(0, len(form.groups), writers):
            own: dict[str, Tensor] = {}
            for rank, names in enumerate(form.groups[first : first + writers]):
                own |= gathered({name: state[name] for name in names}, keep=weights.index == rank)
            yield functools.partial(stripes, own)

    places = weights.on_first_rank(what, prepare)
    blanks = (blank for file in form.files.values() for blank in file.values())
    if is_worthwhile(weights.comm, blanks):
        with suppress(CheckpointError):
            return write_stripes(weights, what, rounds(weights.size))
    return write_stripes(weights, what, rounds(1))


def _save_with_own_method(module: Any, wholes: dict[int, Any], staging: Path, options: dict[str, Any]) -> None:
    """The whole tensors are the parameters, so the method may find them in any way, and may run the model."""
    packed = [layer for layer in packed_layers(module) if id(layer.weight) in wholes]
    with as_plain(module, wholes), ExitStack() as stack:
        if formats.holds_own_adapters(module):
            vars(module).pop("hf_quantizer", None)  # It would ask for the base's weights.
        for layer in packed:
            stack.enter_context(unpacked(layer))
        module.save_pretrained(str(staging), **options)


@contextmanager
def _staging(target: Path) -> Iterator[str]:
    if folder.holds_checkpoint(target):
        raise CheckpointError("That folder holds a checkpoint from autopar.save. Choose another.")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".export-") as staging:
        yield staging


def _publish(staging: Path, target: Path) -> None:
    """Move the new files in, and remove what is left of an earlier export of the same weights."""
    written = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
    if not written:
        raise CheckpointError("The model's save_pretrained wrote nothing. It needs rank 0 of the job in the mesh.")
    for name in written:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, target / name)
    stems = {match[1] for name in written if (match := _WEIGHT_FILE.fullmatch(str(name)))}
    for file in target.iterdir():
        if (match := _WEIGHT_FILE.fullmatch(file.name)) and match[1] in stems and Path(file.name) not in written:
            file.unlink()

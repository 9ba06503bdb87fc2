"""Inductor's entry point."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def fake_mode_with_shapes() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def named_source(name: str) -> Any:
    """What a shape environment needs to be told about where a size comes from."""
    from torch._dynamo.source import LocalSource

    return LocalSource(name)


@contextmanager
def compiling(fake_mode: Any, deterministic: bool, joins_sums: bool) -> Iterator[None]:
    """The context of the functions below. Callers check sizes themselves, so the code need not at each call.

    If Inductor fuses a sum over columns with one over rows, it leaves that sum's part of a concatenation unwritten.
    """
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config as inductor_config

    changes = {"deterministic": deterministic, "size_asserts": False, "alignment_asserts": False}
    settings = inductor_config.patch(changes | ({"triton.mix_order_reduction": False} if joins_sums else {}))
    # That cache would be keyed on a Python function's name; Inductor's own is keyed on the traced graph.
    with tracing(TracingContext(fake_mode)), config.patch(enable_autograd_cache=False), settings, torch.no_grad():
        yield


def compile_boxed(function: Any, fakes: list[Any]) -> tuple[Any, str | None]:
    """Code for ``function(*fakes)``, and its key in Inductor's cache. It takes one list of arguments, and empties it.

    The function changes no argument, so the code needs none of the wrappers that AOTAutograd puts around it.
    """
    from torch._dynamo.utils import GmWrapper
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    made = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    compile_fx(GmWrapper(function, lambda args: args), fakes, inner_compile=inner)  # type: ignore[arg-type]
    (code,) = made
    return getattr(code, "current_callable", code), getattr(code, "_fx_graph_cache_key", None)


def load_boxed(key: str, fakes: list[Any]) -> Any:
    """What ``compile_boxed`` made under this key, or ``None`` if the cache has it no more."""
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.output_code import CompiledFxGraphConstants
    from torch._inductor.utils import BoxedBool

    constants = CompiledFxGraphConstants()
    code, _ = FxGraphCache.load_with_key(key, [], fakes, True, None, False, constants)
    if code is None:
        return None
    code.post_compile(fakes, constants, {"cudagraphs": BoxedBool(False), "is_backward": False})
    return code.current_callable


def settings_key(fakes: list[Any]) -> str:
    """Inductor's hash of all that its code depends on, except the graph: arguments, versions, device and settings."""
    from torch._inductor.codecache import compiled_fx_graph_hash

    graph = torch.fx.Graph()
    graph.output(())
    return compiled_fx_graph_hash(torch.fx.GraphModule({}, graph), fakes, {}, [])[0]


def cache_folder() -> Path | None:
    """``None`` if Inductor's cache is turned off."""
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()) if config.fx_graph_cache and not config.force_disable_caches else None

"""Short timings of kernels and collectives, and the figures fitted to them.

All ranks probe at once, as they will train at once. Noise only ever adds to wall time, so a low quantile of the
trials counts. No probe draws from the user's random generators.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.graphs import idle
from autopar.base.compat.operators import fused_adamw
from autopar.base.errors import PlanError
from autopar.ir.layout.convert import Kind
from autopar.job.comm.agreement import everywhere
from autopar.job.comm.communicator import Comm
from autopar.job.comm.offload import update_threads
from autopar.job.hardware.parts import COLLECTIVES, Axis, Kernels, Line, Network, Rates
from autopar.job.pinned import host_empty

T = TypeVar("T")
MIB = 2**20
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ADAM_PASSES = 7
"""Fused Adam reads four tensors and writes three."""
_GPU_CYCLES_PER_S = 2e9
_HOST_BUSY_S = 0.1
_SUSTAINED_S = 0.7
"""A GPU is faster in a burst than in training, where its power limit has lowered the clock."""
_LONG_COLLECTIVE_S = 0.004
"""A collective that takes this much longer than its latency shows the bandwidth well enough."""
_LEAST_OVERLAP = 0.3
"""Even traffic that hides badly is best started early, since ranks arrive at different times."""


def uses_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def attempted(comm: Comm, doing: str, probe: Callable[[], T]) -> T:
    """Its failure on any rank, as for lack of memory, is a ``PlanError`` on all, so that they can go on without it."""

    def run() -> T:
        try:
            return probe()
        except (RuntimeError, MemoryError, OSError) as error:
            raise PlanError(f"A timing failed: {error}") from error

    return everywhere(comm, doing, run, PlanError)


def device_figures(comm: Comm, default: Kernels, crowding: float) -> tuple[Kernels, float, float, float]:
    """The kernels, and the bandwidths of the link to the host, of a CPU optimizer, and of both at once (or 0)."""
    comm.exchange([0])
    timings = partial(_gpu_timings, comm.device, default) if comm.device.type == "cuda" else _cpu_timings
    own = attempted(comm, "measuring the devices", timings)
    own |= _host_timings(comm) if comm.device.type == "cuda" else {}
    own["issue"] = min(own["issue"], _issue_s(comm.device))  # A host's slow spell can outlast one probe.
    everyone = comm.gather_objects(own)
    # Each entry is seconds per unit: per call, per byte or per operation.
    cost = {name: crowding * statistics.median_low(each[name] for each in everyone) for name in own}
    matmul = Rates(*(1 / cost[f"matmul {dtype}"] for dtype in _DTYPES))
    if default.matmul.float8:
        matmul = replace(matmul, float8=matmul.bfloat16 * default.matmul.float8 / default.matmul.bfloat16)

    def scaled(kind: str) -> Rates:
        """Where a kind was not timed, it keeps the preset's ratio to the matmul."""
        rates = getattr(default, kind)
        usual = {dtype: matmul.of(dtype) * rates.of(dtype) / default.matmul.of(dtype) for dtype in _DTYPES}
        return Rates(*(1 / cost.get(f"{kind} {dtype}", 1 / rate) for dtype, rate in usual.items()))

    kernels = replace(
        default,
        matmul=matmul,
        attention=scaled("attention"),
        convolution=scaled("convolution"),
        elementwise_flops=1 / cost.get("elementwise", 2 / matmul.float32),
        memory_bandwidth=1 / cost["memory"],
        launch_s=cost.get("launch", default.launch_s),
        exposed=cost["operand"] / cost["memory"] if "operand" in cost else default.exposed,
        issue_s=cost["issue"],
    )
    return kernels, 1 / cost.get("host link", cost["memory"]), 1 / cost["optimizer"], 1 / cost.get("both", math.inf)


def axis_figures(comm: Comm, axis: int, default: Network, crowding: float) -> Axis:
    if comm.shape[axis] == 1:
        return default.axis(comm.shape, axis)
    limit_bytes = (128 if comm.device.type == "cuda" else 8) * MIB
    lines, slowdown = [], crowding if _is_own_work(comm, axis) else 1
    for kind in COLLECTIVES:
        latency_s, size_bytes = _collective_s(comm, kind, axis, 0, trials=9), MIB // 2
        while (
            seconds := _collective_s(comm, kind, axis, size_bytes, trials=3)
        ) < latency_s + _LONG_COLLECTIVE_S and size_bytes < limit_bytes:
            size_bytes *= 16 if seconds < latency_s + _LONG_COLLECTIVE_S / 8 else 4
            size_bytes = min(size_bytes, limit_bytes)
        lines.append(Line(latency_s * slowdown, size_bytes / max(seconds - latency_s, seconds / 4) / slowdown))
    return Axis(*lines)


def overlap(comm: Comm, axes: Sequence[Axis]) -> float:
    """The share of a gather's time that hides behind products, on the slowest axis. Equal on all ranks."""
    axis = min((axis for axis, ranks in enumerate(comm.shape) if ranks > 1), key=lambda n: axes[n].all_gather.bandwidth)
    size_bytes = min(int(axes[axis].all_gather.bandwidth * _LONG_COLLECTIVE_S), 128 * MIB)
    gather, x = collective(comm, "all_gather", axis, size_bytes, "gather"), sample((4096,) * 2, torch.half, comm.device)
    product = partial(torch.mm, x, x)

    def alone_s(call: Callable[[], object]) -> float:
        return _together_s(comm, call, trials=5, repeats=1, clock=time.perf_counter)

    count = min(math.ceil(8 * alone_s(gather) / alone_s(product)), 200)

    def run(gathers: int, products: int) -> None:
        with torch.cuda.stream(comm.lanes.stream("gather")) if x.is_cuda else nullcontext():
            for _ in range(gathers):
                gather()
        for _ in range(products):
            product()

    traffic_s, compute_s, both_s = (alone_s(partial(run, *counts)) for counts in ((4, 0), (0, count), (4, count)))
    return min(max((traffic_s + compute_s - both_s) / min(traffic_s, compute_s), _LEAST_OVERLAP), 1.0)


def _is_own_work(comm: Comm, axis: int) -> bool:
    """Whether a collective is all copying by this thread. Its CPU time is then immune to other load on the host."""
    host = comm.lanes.host
    if host is None or not host.shares_memory or comm.device.type != "cpu" or torch.get_num_threads() > 1:
        return False
    return all(len({host.hosts[place] for place in line}) == 1 for line in comm.lanes.lines(axis))


def collective(comm: Comm, kind: Kind, axis: int, size_bytes: int, lane: str = "main") -> Callable[[], Tensor]:
    """A call of about this size."""
    count = comm.shape[axis]
    width = max(size_bytes // 4 // count**2, 1)
    x = torch.zeros(1 if kind == "all_gather" else count, count * width, dtype=torch.float32, device=comm.device)
    join = {"all_gather": (0, 1, count, 1), "all_to_all": (1, 1, count * count * width, 1)}.get(kind)
    return partial(comm.move, x, kind, axis, join, (0, 1, count, 1), lane)


def _collective_s(comm: Comm, kind: Kind, axis: int, size_bytes: int, trials: int) -> float:
    clock = _own_clock() if _is_own_work(comm, axis) else time.perf_counter
    repeats = 4 if comm.device.type == "cuda" else 1
    return _together_s(comm, collective(comm, kind, axis, size_bytes), trials, repeats, clock)


def _together_s(comm: Comm, call: Callable[[], object], trials: int, repeats: int, clock: Callable[[], float]) -> float:
    """Equal on all ranks."""
    call()
    samples = []
    for _ in range(trials):
        comm.exchange([0])
        samples.append(round(_once_s(call, comm.device, repeats, clock) * 1e9))
    # Ranks that arrive early also time their wait, so each trial counts by its faster half.
    by_trial = sorted(statistics.median_low(trial) for trial in zip(*comm.exchange(samples), strict=True))
    return max(by_trial[trials // 4] / 1e9, 1e-6)


def _cpu_timings() -> dict[str, float]:
    device, scale = torch.device("cpu"), min(torch.get_num_threads(), 8)
    timings = {"issue": _issue_s(device), **_cpu_light_timings(scale)}
    timings["optimizer"] = typical_s(_adam_step(size := max(4 * scale, 16) * MIB), device) / (_ADAM_PASSES * size)
    # A kernel in a graph comes with views, and finds its code out of the cache.
    timings["launch"] = 4 * timings["issue"]

    # A square and a thin product tell the cost of an operation from that of an operand's byte.
    shapes = ((512 * scale, 512, 512), (48, 1024, 2048 * scale))
    square_s, thin_s = (_matmul_s(*shape, torch.float32, device) for shape in shapes)
    square_bytes, thin_bytes = (_bytes_per_flop(*shape, torch.float32) for shape in shapes)
    byte_s = timings["operand"] = max((thin_s - square_s) / (thin_bytes - square_bytes), timings["memory"] / 2)

    def arithmetic_s(seconds: float, size_bytes: float) -> float:
        return max(seconds - size_bytes * byte_s, seconds / 2)

    timings[f"matmul {torch.float32}"] = arithmetic_s(square_s, square_bytes)
    for dtype, size in ((torch.float64, 256), (torch.bfloat16, 96), (torch.float16, 96)):
        seconds = _matmul_s(size * scale, size, size, dtype, device)
        if size < 256 and seconds < 1 / 20e9:  # The CPU has instructions for it, and needs a larger sample.
            seconds, size = _matmul_s(512 * scale, 512, 512, dtype, device), 512
        timings[f"matmul {dtype}"] = arithmetic_s(seconds, _bytes_per_flop(size * scale, size, size, dtype))
    # For each element of its input, attention moves 12 elements in a step, and a convolution 5.
    seconds = _attention_s((1, 4 * scale, 128, 64), torch.float32, device)
    timings[f"attention {torch.float32}"] = arithmetic_s(seconds, 12 * 4 / (14 * 128))
    seconds = _convolution_s((4 * scale, 64, 16, 16), torch.float32, device)
    timings[f"convolution {torch.float32}"] = arithmetic_s(seconds, 5 * 4 / (6 * 64 * 9))
    return timings


def _cpu_light_timings(scale: int) -> dict[str, float]:
    """Results go to existing tensors, since training reuses memory and a first touch would cost more than the work."""
    device = torch.device("cpu")
    pool = [sample((1024 * scale, 512), torch.float32, device) for _ in range(12)]
    triples = list(zip(pool[::3], pool[1::3], pool[2::3], strict=True))

    def stream() -> None:
        for a, b, result in triples:
            torch.mul(a, b, out=result)

    def mix() -> None:
        torch.sigmoid(pool[0], out=pool[2])
        torch.softmax(pool[3], 1, out=pool[5])
        torch.add(pool[6], pool[7][0], out=pool[8])
        pool[11].view(-1, 8, 8, 64).copy_(pool[9].view(-1, 8, 8, 64).transpose(1, 2))

    return {
        "memory": typical_s(stream, device) / sum(x.nbytes for x in pool),
        "elementwise": typical_s(mix, device) / (4 * pool[0].numel()),
    }


def _bytes_per_flop(m: int, k: int, n: int, dtype: torch.dtype) -> float:
    return dtype.itemsize * (m * k + k * n + m * n) / (2 * m * k * n)


def _gpu_timings(device: torch.device, default: Kernels) -> dict[str, float]:
    """Rates leave out the idle work of the probes' shapes, which pricing adds for each call's own."""
    timings = {"issue": _issue_s(device)}
    x = torch.zeros(64 * MIB, dtype=torch.bfloat16, device=device)
    timings["memory"] = typical_s(partial(x.mul_, 2), device, repeats=8) / (2 * x.nbytes)
    del x
    for dtype, size in zip(_DTYPES, (2048, 2048, 4096, 4096), strict=True):
        seconds = _matmul_s(size, size, size, dtype, device, repeats=2)
        if dtype.itemsize == 2:
            repeats = math.ceil(_SUSTAINED_S / 4 / (seconds * 6 * size**3))
            seconds = _matmul_s(size, size, size, dtype, device, repeats)
        timings[f"matmul {dtype}"] = seconds / default.product_waste(size**2, (), dtype)
    if torch.cuda.get_device_capability(device)[0] >= 8:
        seconds = _attention_s((1, 16, 4096, 128), torch.bfloat16, device) / default.attention_waste(4096)
        timings[f"attention {torch.bfloat16}"] = timings[f"attention {torch.float16}"] = seconds
    return timings


def _host_timings(comm: Comm) -> dict[str, float]:
    """All ranks start each probe together, so a host's ranks get their shares of its link and cores."""
    size, device = 96 * MIB, comm.device

    def buffers() -> tuple[Tensor, Tensor]:
        return host_empty((2, size), torch.uint8, device), torch.zeros(2, size, dtype=torch.uint8, device=device)

    pinned, loaded = attempted(comm, "measuring the link to the host", buffers)
    copies = [partial(to.copy_, x, non_blocking=True) for to, x in ((loaded[0], pinned[0]), (pinned[1], loaded[1]))]
    link_s, threads = typical_s(copies[0], device, repeats=4), torch.get_num_threads()
    torch.set_num_threads(update_threads(comm.lanes))
    try:
        step = _adam_step(size)
        comm.exchange([0])
        step_s, repeats = typical_s(step, torch.device("cpu")), math.ceil(_HOST_BUSY_S / link_s)
        comm.exchange([0])
        streams, started, steps = [comm.lanes.stream(lane) for lane in ("gather", "reduce")], time.perf_counter(), 0
        for stream, copy in [*zip(streams, copies, strict=True)] * repeats:
            with torch.cuda.stream(stream):
                copy()
        while not all(stream.query() for stream in streams):
            step()
            steps += 1
        both_s = (time.perf_counter() - started) / (2 * repeats + _ADAM_PASSES * steps)
    finally:
        torch.set_num_threads(threads)
    return {"host link": link_s / size, "optimizer": step_s / (_ADAM_PASSES * size), "both": both_s / size}


def _issue_s(device: torch.device) -> float:
    x = torch.zeros(8, dtype=torch.float32, device=device)
    return min(typical_s(lambda: torch.ops.aten.add.Tensor(x, x), device, repeats=100) for _ in range(8))


def _adam_step(size_bytes: int) -> Callable[[], object]:
    tensors = [[torch.ones(size_bytes // 4, dtype=torch.float32, device="cpu")] for _ in range(4)]
    steps = [torch.ones((), dtype=torch.float32, device="cpu")]
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    return partial(fused_adamw, *tensors, [], steps, amsgrad=False, maximize=False, **settings)


def _matmul_s(m: int, k: int, n: int, dtype: torch.dtype, device: torch.device, repeats: int = 1) -> float:
    """Per operation, over the three products of a linear layer, whose speeds can differ tenfold on a CPU."""
    x, weight, gradient = (sample(shape, dtype, device) for shape in ((m, k), (n, k), (m, n)))

    results = [torch.empty_like(each) for each in (gradient, x, weight)]  # New pages cost a CPU more than a product.

    def layer() -> None:
        for left, right, result in zip((x, gradient, gradient.T), (weight.T, weight, x), results, strict=True):
            torch.mm(left, right, out=result)

    return typical_s(layer, device, repeats, trials=3) / (6 * m * k * n)


def _attention_s(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> float:
    """Per operation: two products forward and five backward. Only a GPU skips the masked half at this length."""
    batch, heads, length, width = shape
    causal = device.type == "cuda"
    attend = partial(F.scaled_dot_product_attention, is_causal=causal)
    seconds = _training_s(attend, [sample(shape, dtype, device) for _ in range(3)], repeats=4 if causal else 1)
    return seconds / (14 * batch * heads * length**2 * width / (2 if causal else 1))


def _convolution_s(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> float:
    x, weight = sample(shape, dtype, device), sample((shape[1], shape[1], 3, 3), dtype, device)
    return _training_s(partial(F.conv2d, padding=1), [x, weight]) / (6 * x.numel() * shape[1] * 9)


def _training_s(function: Callable[..., Tensor], inputs: list[Tensor], repeats: int = 1) -> float:
    """Forward and backward of a function whose result is shaped like its first input."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.clone().requires_grad_() for x in inputs]
        tangent = inputs[0].clone()
        return typical_s(lambda: torch.autograd.grad(function(*leaves), leaves, tangent), tangent.device, repeats)


def sample(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A GPU multiplies zeros faster than real values, because that takes less power."""
    if device.type == "cpu" or dtype is torch.bool:
        return torch.full(shape, 0.5, dtype=dtype, device=device)
    drawn, generator = dtype if dtype.itemsize > 1 else torch.half, torch.Generator(device).manual_seed(0)
    return torch.randn(shape, dtype=drawn, device=device, generator=generator).to(dtype)


def in_turns(calls: Sequence[tuple[Callable[[], Callable[[], object]], int]], device: torch.device) -> list[float]:
    """The seconds of each call, given what makes it and how often a step runs it. Only one holds memory at a time.

    As in training, a CPU comes to each from other work, and a GPU runs them long enough to reach its power limit.
    """
    if device.type == "cpu":
        clock = _own_clock()
        rounds: list[list[float]] = []
        while len(rounds) < 3 and sum(map(sum, rounds)) < _SUSTAINED_S:
            rounds.append([_once_s(make(), device, 1, clock) for make, _ in calls])
        return [statistics.median_low(samples) for samples in zip(*rounds, strict=True)]
    first = [_gpu_turn(make(), 2, 0.0, device)() for make, _ in calls]
    step_s = sum(n * time_s for (_, n), (time_s, _) in zip(calls, first, strict=True))
    share, turns = _SUSTAINED_S / max(2 * step_s, _SUSTAINED_S), []
    for (make, count), (time_s, host_s) in [*zip(calls, first, strict=True)] * 2:
        repeats = min(math.ceil(count * share) + 1, 64)
        turns.append(_gpu_turn(make(), repeats, 1.5 * repeats * host_s * (2 * host_s > time_s), device))
    return [read()[0] for read in turns[len(calls) :]]


def _gpu_turn(
    call: Callable[[], object], repeats: int, head_start_s: float, device: torch.device
) -> Callable[[], tuple[float, float]]:
    """What waits for the device's and the host's seconds a call. A host that could fall behind gets a head start."""
    start, end, stream = *(torch.cuda.Event(enable_timing=True) for _ in range(2)), torch.cuda.current_stream(device)
    idle(int(head_start_s * _GPU_CYCLES_PER_S))
    start.record(stream)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    host_s = (time.perf_counter() - started) / repeats
    end.record(stream)

    def read() -> tuple[float, float]:
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats, host_s

    return read


def typical_s(call: Callable[[], object], device: torch.device, repeats: int = 1, trials: int = 4) -> float:
    call()
    clock = _own_clock() if device.type == "cpu" else time.perf_counter
    samples = [_once_s(call, device, repeats, clock) for _ in range(trials)]
    return min(samples) if device.type == "cpu" and clock is time.perf_counter else statistics.median_low(samples)


def _own_clock() -> Callable[[], float]:
    """A lone thread's CPU time leaves out other processes' turns. But some systems count it in long ticks."""
    is_fine = len({time.thread_time() for _ in range(64)}) > 3
    return time.thread_time if is_fine and torch.get_num_threads() == 1 else time.perf_counter


def _once_s(
    call: Callable[[], object], device: torch.device, repeats: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    synchronize = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    synchronize()
    started = clock()
    for _ in range(repeats):
        call()
    synchronize()
    return (clock() - started) / repeats

"""Adam on many fp32 tensors in one kernel, which also writes the new weights in 16 bits. Importing it needs Triton."""
# mypy: ignore-errors

import functools
import math

import torch
import triton
import triton.language as tl

from autopar.base.compat.operators import fused_adamw

_BLOCK = 2048
_COLUMNS = 7


@triton.jit
def _pointer(row, column: tl.constexpr, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(row + column).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _update(row, at, live, divisor, numbers, DECOUPLED: tl.constexpr, NARROW: tl.constexpr):
    decay, beta1, rest1, beta2, rest2, eps, step_size, root = numbers
    weights, firsts, seconds = _pointer(row, 0, tl.float32), _pointer(row, 2, tl.float32), _pointer(row, 3, tl.float32)
    weight, gradient = tl.load(weights + at, live), tl.load(_pointer(row, 1, tl.float32) + at, live)
    if divisor is not None:
        gradient = tl.div_rn(gradient, tl.load(divisor))
    if DECOUPLED:
        weight -= decay * weight
    elif decay != 0:
        gradient += decay * weight
    first = beta1 * tl.load(firsts + at, live) + rest1 * gradient
    second = beta2 * tl.load(seconds + at, live) + rest2 * gradient * gradient
    weight -= tl.div_rn(step_size * first, tl.div_rn(tl.sqrt_rn(second), root) + eps)
    tl.store(weights + at, weight, live)
    tl.store(firsts + at, first, live)
    tl.store(seconds + at, second, live)
    tl.store(_pointer(row, 5, NARROW) + at, weight.to(NARROW), live)


@triton.jit
def _corrections(table, factors, lr: tl.float64, log1: tl.float64, log2: tl.float64, COLUMNS: tl.constexpr):
    number = tl.program_id(0)
    step = tl.load(tl.load(table + number * COLUMNS + 4).to(tl.pointer_type(tl.float32))).to(tl.float64)
    tl.store(factors + 2 * number, (lr / (1 - tl.exp(step * log1))).to(tl.float32))
    tl.store(factors + 2 * number + 1, tl.sqrt(1 - tl.exp(step * log2)).to(tl.float32))


@triton.jit
def _adam(
    table, factors, owners, starts, divisor, decay, beta1, rest1, beta2, rest2, eps,
    DECOUPLED: tl.constexpr, NARROW: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row of ``table`` has a tensor's addresses and its size. Only whole blocks are read in vectors."""
    number = tl.load(owners + tl.program_id(0))
    row, start = table + number * COLUMNS, (tl.program_id(0) - tl.load(starts + number)).to(tl.int64) * BLOCK
    at, size = start + tl.arange(0, BLOCK), tl.load(row + 6)
    numbers = decay, beta1, rest1, beta2, rest2, eps, tl.load(factors + 2 * number), tl.load(factors + 2 * number + 1)
    if start + BLOCK <= size:
        _update(row, at, None, divisor, numbers, DECOUPLED, NARROW)
    else:
        _update(row, at, at < size, divisor, numbers, DECOUPLED, NARROW)


@functools.lru_cache(maxsize=16)
def _blocks(sizes, device):
    """Each block's tensor, and each tensor's first block."""
    counts = torch.tensor([triton.cdiv(size, _BLOCK) for size in sizes], dtype=torch.int32, device="cpu")
    return torch.repeat_interleave(counts).to(device), (counts.cumsum(0) - counts).to(device)


def takes(weight, gradient, first, second, step):
    addresses = weight.data_ptr() | gradient.data_ptr() | first.data_ptr() | second.data_ptr()
    return not addresses % 16 and step.device == weight.device and step.dtype is torch.float32


@functools.cache
def is_right_on(device):
    """The kernel follows addresses that it reads from memory, which few do. So it must first equal torch's."""
    values = torch.linspace(0.5, 2, 2 * _BLOCK + 5, dtype=torch.float32, device=device)
    step, divisor = values.new_full((), 3), values.new_full((), 2)
    own, theirs = ([values * factor for factor in (1, -2, 0.5, 3)] for _ in range(2))
    copy, numbers = values.bfloat16(), {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3, "weight_decay": 0.1}
    try:
        adam_with_copies([[*own, step, copy]], divisor, **numbers, is_decoupled=True)
    except (triton.TritonError, RuntimeError):  # The latter is that of a compiler's pass, or of a launch.
        return False
    fused_adamw(*([x] for x in theirs), [], [step], amsgrad=False, maximize=False, grad_scale=divisor, **numbers)
    return all(torch.allclose(own[n], theirs[n]) for n in (0, 2, 3)) and torch.equal(copy, own[0].bfloat16())


def adam_with_copies(rows, divisor, lr, beta1, beta2, eps, weight_decay, is_decoupled):
    """A row is a weight, its gradient, two moments, the count of steps with this one, and the weight's copy.

    All are contiguous. The gradients are read divided, and stay as they are.
    """
    device, sizes = rows[0][0].device, tuple(row[0].numel() for row in rows)
    addresses = [[*map(torch.Tensor.data_ptr, row), size] for row, size in zip(rows, sizes, strict=True)]
    table = torch.tensor(addresses, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    factors, (owners, starts) = table.new_empty(2 * len(rows), dtype=torch.float32), _blocks(sizes, device)
    logs = (math.log(beta) if beta else -1e4 for beta in (beta1, beta2))
    _corrections[(len(rows),)](table, factors, float(lr), *logs, _COLUMNS, num_warps=1)
    numbers = (weight_decay * (lr if is_decoupled else 1), beta1, 1 - beta1, beta2, 1 - beta2, eps)
    narrow = tl.bfloat16 if rows[0][-1].dtype is torch.bfloat16 else tl.float16
    constants = (is_decoupled, narrow, _COLUMNS, _BLOCK)
    _adam[(len(owners),)](table, factors, owners, starts, divisor, *map(float, numbers), *constants, num_warps=8)

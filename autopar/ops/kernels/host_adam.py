"""Adam on the host's cores, which also writes the new weights in bf16. The host's C compiler builds it at first use.

Memory sets the speed: torch's kernel would write the divided gradient back, and a cast would read the weights again.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_FLAGS = "-O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -ffp-contract=off -shared -fPIC -x c -"
"""Without contraction, every processor gives the same bits."""
_SOURCE = """
#include <math.h>
#include <stdint.h>
enum { CHUNK = 1 << 15 };

void adam(
    float *weights, const float *gradients, float *firsts, float *seconds, uint16_t *copies, int64_t size, int threads,
    float divisor, float coupled, float shrink, float rest1, float beta2, float rest2, float eps, float rate, float root
) {
    #pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t start = 0; start < size; start += CHUNK) {
        int64_t stop = start + CHUNK < size ? start + CHUNK : size;
        #pragma omp simd
        for (int64_t i = start; i < stop; i++) {
            float gradient = gradients[i] / divisor + (coupled ? coupled * weights[i] : 0);
            float first = firsts[i] + rest1 * (gradient - firsts[i]);
            float second = beta2 * seconds[i] + rest2 * gradient * gradient;
            float weight = shrink * weights[i] - rate * first / (sqrtf(second) / root + eps);
            weights[i] = weight, firsts[i] = first, seconds[i] = second;
            uint32_t bits;
            __builtin_memcpy(&bits, &weight, 4);
            copies[i] = (weight != weight ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
    }
}
"""


@functools.cache
def kernel() -> Callable[..., None] | None:
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS.split(), "-o", path := f"{folder}/adam.so"]
        try:
            subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
            function = ctypes.CDLL(path).adam
        except (OSError, subprocess.CalledProcessError) as error:
            logging.getLogger("autopar").warning(
                "Offloaded updates will be slower than planned: set CC to a C compiler with OpenMP. %s",
                getattr(error, "stderr", error),
            )
            return None
    function.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int64, ctypes.c_int, *[ctypes.c_float] * 9]
    function.restype = None
    return function


def adam_with_copy(row: Sequence[Tensor], copy: Tensor, divisor: Tensor | None, settings: Mapping[str, Any]) -> None:
    """A row is a weight, its gradient, two moments and the count of earlier steps, which stays as it is.

    All are contiguous and in fp32. The gradient is read divided. ``settings`` are those of torch's ``adam``.
    """
    *tensors, count = row
    lr, beta1, beta2, eps, decay = (settings[name] for name in ("lr", "beta1", "beta2", "eps", "weight_decay"))
    decays = (0, 1 - lr * decay) if settings.get("decoupled_weight_decay") else (decay, 1)
    rate, root = lr / (1 - beta1 ** (count.item() + 1)), (1 - beta2 ** (count.item() + 1)) ** 0.5
    numbers = (1 if divisor is None else divisor.item(), *decays, 1 - beta1, beta2, 1 - beta2, eps, rate, root)
    function = kernel()
    assert function is not None and all(x.shape == copy.shape for x in tensors)
    function(*map(Tensor.data_ptr, (*tensors, copy)), copy.numel(), torch.get_num_threads(), *numbers)

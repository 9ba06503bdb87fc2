"""Hardware that can be planned for without being at hand.

A host has eight GPUs, and those with NVLink are the SXM parts. Peak figures are for dense operands and come from
NVIDIA's data sheets, as these pages reproduce them:

* A100 80 GB: https://glennklockwood.com/garden/processors/A100
* H100, and the arithmetic of the H200: https://glennklockwood.com/garden/processors/h100
* H200 memory: https://ttsugriy.github.io/distributed-training-book/appendices/hardware-assumptions
* H200 links, in NVIDIA's description of its own system:
  https://raw.githubusercontent.com/mlcommons/inference_results_v4.1/main/closed/NVIDIA/systems/H200-SXM-141GBx8_TRT_MaxQ.json
* HGX B200: https://zdszero.github.io/Computer/Artificial_Intelligence/Hardware.html
* GB200: https://glennklockwood.com/garden/processors/B200; its rack of 72:
  https://datacrunch.io/blog/nvidia-gb200-nvl72-for-ai-training-and-inference
* A100 40 GB: https://sysrqmts.com/es/gpus/compare/nvidia-a100-sxm4-40-gb-vs-nvidia-tesla-t4
* A10G: https://www.baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference/
* L4: https://store.sourcecode.com/en-us/bg-bucket-compare/125/9820, and its arithmetic:
  https://github.com/Lightning-AI/pytorch-lightning/blob/0099032b35bf52f74c6229793be5891e30f091f4/src/lightning/fabric/utilities/throughput.py
* L40S: https://www.mullet.se/product.html?product_id=355414
* RTX 4090: https://waredb.com/processor/nvidia-geforce-rtx-4090
* RTX 3090: https://gpu.spicedreamphone.com/en/gpu/a40-pcie-vs-geforce-rtx-3090
* RTX 5090: https://www.spheron.network/blog/nvidia-rtx-5090-specs/
* RTX A6000: https://sysrqmts.com/es/gpus/compare/nvidia-rtx-a6000-vs-nvidia-tesla-p40

The 16-bit peaks of the last three are derived from fp32's: twice it on GeForce cards, as on the 4090, and four times
on the A6000.

The A100's achieved shares, the devices' spread, the idle work and the all-to-all's share follow the published runs of
``bench.published``. The H100's and H200's shares are near those of our own kernels on an H200. The rest are estimates.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from autopar.job.hardware.parts import Kernels, Line, Network, Rates

GIB = 2**30
GPU_MARGIN = 0.08
"""The share of a GPU's memory left to the driver, communicators, library workspaces and fragmentation."""
HOST_MARGIN = 0.15
"""The share of a host's memory left to libraries, data loaders and the system."""


class Preset(NamedTuple):
    device_type: Literal["cuda", "cpu"]
    memory: int
    kernels: Kernels
    network: Network
    host_bandwidth: float
    host_memory_bandwidth: float
    overlap: float
    host_memory: int
    host_total_bandwidth: float | None = None


def network_bandwidth(gbit_s: float) -> float:
    """The bytes a second that collectives get from a network card."""
    return gbit_s / 8 * 1e9 * 0.9


def _gpu(
    *,
    memory_gib: float,
    tflops: tuple[float, float, float],
    has_float8: bool,
    processors: int,
    hbm_gb_s: float,
    nvlink_gb_s: float | None,
    network_gbit_s: float,
    pcie_gb_s: float,
    matmul_share: float,
    attention_share: float,
    host_gib: int,
    per_host: int = 8,
    nvlink_share: float = 0.75,
    host_gb_s: float = 200,
) -> Preset:
    """``tflops`` is for fp64, fp32 and the 16-bit types. Links and the host's memory are given per GPU.

    ``host_gb_s`` is the memory bandwidth of a host of eight, of which one rank's cores reach less than half.
    """
    double, single, half = (1e12 * rate for rate in tflops)

    def rates(wide_share: float, half_share: float, float8_gain: float | None = None) -> Rates:
        float8 = half * half_share * float8_gain if has_float8 and float8_gain else None
        return Rates(double * wide_share, single * wide_share, half * half_share, half * half_share, float8)

    kernels = Kernels(
        matmul=rates(0.78, matmul_share, 1.9),
        attention=rates(0.45, attention_share),
        convolution=rates(0.7, matmul_share * 0.6),
        elementwise_flops=single / 2,
        memory_bandwidth=hbm_gb_s * 1e9 * 0.8,
        exposed=0.2,
        launch_s=2.5e-6,
        issue_s=8e-6,
        peak=rates(1, 1, 2),
        idle_results=0.4 * processors * 128 * 256,
        idle_keys=320,
        unaligned=2.5,
        idle_width=40,
    )
    # Without NVLink, a host's GPUs share its PCIe roots, and copy through its memory.
    inside = Line(1e-6, nvlink_gb_s * 1e9 * nvlink_share) if nvlink_gb_s else Line(4e-6, pcie_gb_s * 1e9 * 0.3)
    between = Line(5e-6, network_bandwidth(network_gbit_s))
    network = Network(per_host, 25e-6, inside, between, straggling=0.005, spread=0.035, all_to_all_share=0.6)
    memory = int(memory_gib * GIB * (1 - GPU_MARGIN))
    host_memory = int(host_gib * GIB * (1 - HOST_MARGIN))
    link, cores = pcie_gb_s * 1e9 * 0.75, min(0.45 * host_gb_s, 150) * 1e9
    return Preset("cuda", memory, kernels, network, link, cores, 0.8, host_memory, host_gb_s * 1e9)


_CPU = Preset(
    device_type="cpu",
    memory=8 * GIB,
    kernels=Kernels(
        matmul=Rates(40e9, 80e9, 4e9, 4e9),
        attention=Rates(20e9, 40e9, 4e9, 4e9),
        convolution=Rates(10e9, 50e9, 4e9, 4e9),
        elementwise_flops=1.5e9,
        memory_bandwidth=20e9,
        exposed=4.0,
        launch_s=12e-6,
        issue_s=4e-6,
    ),
    network=Network(ranks_per_host=8, launch_s=40e-6, inside=Line(40e-6, 3e9), between=Line(150e-6, 0.3e9)),
    host_bandwidth=15e9,
    host_memory_bandwidth=15e9,
    overlap=0.0,
    host_memory=8 * GIB,
)
"""One AVX2 core per rank, shared memory within a host, and 25 Gbit/s Ethernet that a host's ranks share."""

PRESETS = {
    "a100": _gpu(
        memory_gib=79, host_gib=256, tflops=(19.5, 19.5, 312), has_float8=False, processors=108, hbm_gb_s=2039,
        nvlink_gb_s=300, network_gbit_s=200, pcie_gb_s=32, matmul_share=0.79, attention_share=0.42, nvlink_share=0.58,
    ),
    "a100-40gb": _gpu(
        memory_gib=39, host_gib=128, tflops=(19.5, 19.5, 312), has_float8=False, processors=108, hbm_gb_s=1555,
        nvlink_gb_s=300, network_gbit_s=200, pcie_gb_s=32, matmul_share=0.79, attention_share=0.42, nvlink_share=0.58,
    ),
    "h100": _gpu(
        memory_gib=79, host_gib=256, tflops=(67, 67, 989), has_float8=True, processors=132, hbm_gb_s=3350,
        nvlink_gb_s=450, network_gbit_s=400, pcie_gb_s=64, matmul_share=0.73, attention_share=0.42,
    ),
    "h200": _gpu(
        memory_gib=139, host_gib=256, tflops=(67, 67, 989), has_float8=True, processors=132, hbm_gb_s=4800,
        nvlink_gb_s=450, network_gbit_s=400, pcie_gb_s=64, matmul_share=0.74, attention_share=0.42,
    ),
    "b200": _gpu(
        memory_gib=178, host_gib=256, tflops=(37, 75, 2250), has_float8=True, processors=148, hbm_gb_s=7700,
        nvlink_gb_s=900, network_gbit_s=400, pcie_gb_s=64, matmul_share=0.66, attention_share=0.37,
    ),
    "gb200": _gpu(
        memory_gib=184, host_gib=224, tflops=(45, 90, 2500), has_float8=True, processors=152, hbm_gb_s=8000,
        nvlink_gb_s=900, network_gbit_s=400, pcie_gb_s=450, matmul_share=0.66, attention_share=0.37, per_host=72,
        host_gb_s=1500,
    ),
    "a10g": _gpu(
        memory_gib=22, host_gib=96, tflops=(1, 35, 70), has_float8=False, processors=80, hbm_gb_s=600,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=32, matmul_share=0.88, attention_share=0.7,
    ),
    "l4": _gpu(
        memory_gib=22, host_gib=96, tflops=(0.5, 30.3, 121), has_float8=True, processors=58, hbm_gb_s=300,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=32, matmul_share=0.55, attention_share=0.42,
    ),
    "l40s": _gpu(
        memory_gib=44, host_gib=192, tflops=(1.4, 91.6, 362), has_float8=True, processors=142, hbm_gb_s=864,
        nvlink_gb_s=None, network_gbit_s=50, pcie_gb_s=32, matmul_share=0.62, attention_share=0.45,
    ),
    "rtx4090": _gpu(
        memory_gib=23.5, host_gib=128, tflops=(1.3, 82.6, 165), has_float8=True, processors=128, hbm_gb_s=1008,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=32, matmul_share=0.92, attention_share=0.8, host_gb_s=90,
    ),
    "rtx3090": _gpu(
        memory_gib=23.5, host_gib=128, tflops=(0.56, 35.6, 71), has_float8=False, processors=82, hbm_gb_s=936,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=32, matmul_share=0.92, attention_share=0.8, host_gb_s=90,
    ),
    "rtx5090": _gpu(
        memory_gib=31.3, host_gib=128, tflops=(1.6, 105, 210), has_float8=True, processors=170, hbm_gb_s=1792,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=64, matmul_share=0.92, attention_share=0.8, host_gb_s=90,
    ),
    "a6000": _gpu(
        memory_gib=47.4, host_gib=128, tflops=(1.2, 38.7, 155), has_float8=False, processors=84, hbm_gb_s=768,
        nvlink_gb_s=None, network_gbit_s=12.5, pcie_gb_s=32, matmul_share=0.75, attention_share=0.55,
    ),
    "cpu": _CPU,
}  # fmt: skip

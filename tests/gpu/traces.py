"""What ran beside what, from a profile of the device."""

import json
import re

import torch


def kernels_of(work, path):
    """When the kernels of ``work()`` ran, in milliseconds from the first. The profiler's trace goes to ``path``."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(path))
    kernels = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    origin, spans = min(event["ts"] for event in kernels), {"collectives": [], "products": [], "others": []}
    for event in kernels:
        name, start_ms = event["name"].lower(), (event["ts"] - origin) / 1e3
        kind = "collectives" if "nccl" in name else "products" if re.search("gemm|nvjet", name) else "others"
        spans[kind].append((start_ms, start_ms + event["dur"] / 1e3))
    return spans


def hidden_products(spans):
    """How many products ran beside a collective for most of their time."""
    return sum(
        any(min(end, until) - max(start, since) > 0.8 * (end - start) for since, until in spans["collectives"])
        for start, end in spans["products"]
    )

"""Which kernels to time on the local device, and how their timings become runs."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.devices import catalogue_part
from flopcast.results.result import Result

if TYPE_CHECKING:
    from flopcast.calibration.stopwatch import Host

Kernel = dict[str, Any]

LONGEST_CALL_S = 0.05  # on a CPU; larger kernels are left out, since a CPU without bf16 units is a hundred times slower
_COPY_ROW = 4096
# On a GPU: squares, the layers of 8B and 70B models at training and decoding sizes, and shapes that end in a part wave.
_GPU_GEMMS = [
    *((size, size, size) for size in (512, 1024, 2048, 4096, 8192)),
    *((m, k, n) for m in (16, 128, 1024, 8192) for k, n in ((4096, 6144), (4096, 28672), (14336, 4096), (8192, 1280))),
    *((3000, 4096, 5000), (4352, 2048, 4352), (16384, 512, 4096), (512, 32768, 512)),
]
_SUSTAINED_GEMMS = [(8192, 8192, 8192), (8192, 4096, 28672), (8192, 14336, 4096)]
_CPU_GEMMS = [(64, 64, 64), (128, 128, 128), (64, 512, 256), (256, 256, 256), (512, 512, 512), (1024, 1024, 1024)]
# Batch, heads, length and head width.
_GPU_ATTENTION = [(16, 32, 1024, 128), (4, 32, 2048, 64), (2, 32, 4096, 128), (1, 32, 8192, 128), (1, 8, 32768, 128)]
_CPU_ATTENTION = [(1, 2, 64, 64), (1, 4, 128, 64), (1, 4, 256, 64), (1, 4, 512, 64)]
_GPU_COPIES_MIB, _CPU_COPIES_MIB = (1, 4, 16, 64, 256, 1024), (16, 64)


class Measurements(Result, frozen=True, kw_only=True):
    runs: list[dict[str, Any]]
    assumed: list[str]
    warnings: list[str]


def measure(
    device: str | None = None, gpu: str | dict[str, Any] | None = None, progress: Callable[[str], object] | None = None
) -> Measurements:
    """Time GEMMs, attention and copies on a local device through PyTorch. `validate` takes the `runs` of the result.

    `gpu` names the part that the device is. Where neither that nor the device's own name gives one, the runs describe a
    custom chip with the rates that were measured. `progress` is called with a line for each kernel.
    """
    notes = Notes()
    described = None if gpu is None else load_chip(gpu, notes)[1]
    if find_spec("torch") is None:
        raise InputError("measure: needs PyTorch; install it with `pip install 'flopcast[torch]'`.")
    from flopcast.calibration.stopwatch import open_device, usual_device

    host = open_device(notes.default("device", device, usual_device()))
    if described and not host.is_gpu:
        notes.warn("The CPU was timed, but the runs name a GPU; leave out --gpu unless that describes this CPU.")
    if described is None and (described := catalogue_part(host.name)):
        notes.assume("system.gpu", described, f"for {host.name}")
    timed = _timings(host, progress or (lambda line: None), notes)
    system = {"gpu": described or _custom_chip(host, timed, notes)}
    runs = [
        {
            "id": f"measured-{_kind(kernel)}/{label}",
            "suite": f"measured-{_kind(kernel)}",
            "job": {"system": system, "software": "torch", "kernel": kernel},
            "measured": {"time_s": float(f"{time_s:.5g}")},
            "detail": {"device": host.name, "torch": host.torch_version},
        }
        for label, kernel, time_s in timed
    ]
    return Measurements(runs=runs, assumed=notes.assumed, warnings=notes.warnings)


def _kernels(is_gpu: bool, dtype: str) -> dict[str, Kernel]:
    """By label; on a CPU, each kind from the smallest up."""
    kernels: dict[str, Kernel] = {}
    for m, k, n in _GPU_GEMMS if is_gpu else _CPU_GEMMS:
        kernels[f"{m}x{k}x{n}"] = {"op": "gemm", "m": m, "k": k, "n": n, "dtype": dtype}
    for batch, heads, length, width in _GPU_ATTENTION if is_gpu else _CPU_ATTENTION:
        sizes = {"batch": batch, "heads": heads, "seq_len": length, "head_dim": width}
        how = {"dtype": dtype, "causal": True, "pass": "forward+backward"}
        kernels[f"b{batch}-h{heads}-s{length}-d{width}"] = {"op": "attention", "phase": "train", **sizes, **how}
    for size_mib in _GPU_COPIES_MIB if is_gpu else _CPU_COPIES_MIB:
        # A job has no copy. A ReLU moves the same bytes: each value is read once and written once.
        rows = size_mib * 2**20 // (2 * _COPY_ROW)
        kernels[f"{size_mib}MiB"] = {"op": "pointwise", "ops": ["relu"], "m": rows, "n": _COPY_ROW}
    for m, k, n in _SUSTAINED_GEMMS if is_gpu else ():  # last, since they heat the chip
        kernels[f"{m}x{k}x{n}-sustained"] = {"op": "gemm", "m": m, "k": k, "n": n, "dtype": dtype, "sustained": True}
    return kernels


def _kind(kernel: Kernel) -> str:
    return "copy" if kernel["op"] == "pointwise" else str(kernel["op"])


def _timings(host: "Host", progress: Callable[[str], object], notes: Notes) -> list[tuple[str, Kernel, float]]:
    from flopcast.calibration.stopwatch import time_kernel

    kernels, timed, too_slow = _kernels(host.is_gpu, host.dtype), [], set()
    for number, (label, kernel) in enumerate(kernels.items(), 1):
        step = f"{number}/{len(kernels)} {_kind(kernel)} {label}"
        if kernel["op"] in too_slow:
            progress(f"{step}: left out, as too slow here")
        elif (timing := time_kernel(kernel, host, "sustained" in kernel)) is None:
            notes.warn(f"The {_kind(kernel)} {label} is left out: it does not fit in the device's free memory.")
        else:
            time_s, repeats = timing
            timed.append((label, kernel | {"repeats": repeats}, time_s))
            progress(f"{step}: {time_s * 1e6:,.1f} us")
            if not host.is_gpu and time_s > LONGEST_CALL_S / 8:  # the next has up to eight times the work
                too_slow.add(kernel["op"])
    if {kernel["op"] for _, kernel, _ in timed} < {"gemm", "attention", "pointwise"}:
        raise InputError(f"device: {host.name} has too little free memory; stop what else runs on it, and try again.")
    return timed


def _custom_chip(host: "Host", timed: list[tuple[str, Kernel, float]], notes: Notes) -> dict[str, Any]:
    flops_s = max(2 * each["m"] * each["k"] * each["n"] / time_s for _, each, time_s in timed if each["op"] == "gemm")
    # The largest copy, which no cache holds.
    bytes_s = [4 * each["m"] * each["n"] / time_s for _, each, time_s in timed if each["op"] == "pointwise"][-1]
    peak = max(1e9, float(f"{flops_s:.3g}"))  # the least rate that a chip may have
    chip = {
        "name": host.name,
        "architecture": "generic",
        f"{host.dtype}_flops": peak,
        "memory_gb_s": float(f"{bytes_s / 1e9:.3g}"),
        "memory_gb": round((host.memory_bytes or _host_memory_bytes()) / 2**30, 1),
        "sm_count": host.cores,
        "l2_mb": host.cache_bytes / 2**20,
    }
    if not host.is_gpu:  # a GPU's proportions would make a CPU's vector units and caches slower than its memory
        levels = ("l2_gb_s", "shared_gb_s", "register_gb_s")
        ample = float(f"{max(peak, 4 * bytes_s):.3g}")
        chip |= {"vector_fp32_flops": ample} | dict.fromkeys(levels, ample / 1e9)
    notes.warn(
        f"{host.name} is not in the catalogue, so the runs describe a custom chip with the measured "
        f"{flops_s / 1e12:.3g} TFLOP/s and {bytes_s / 1e9:.3g} GB/s as its peaks. "
        + ("--gpu names a part or a file of datasheet figures." if host.is_gpu else "A CPU's times follow it loosely.")
    )
    return chip


def _host_memory_bytes() -> int:
    """No timing depends on it, so a round figure serves where the system does not tell."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 * 2**30

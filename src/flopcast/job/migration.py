"""A calibration of revision 1, restated so that it still brings its runs to their measured times.

A calibration holds only the constants that its fit moved, and relies on the built-in values of the others. So where
a built-in value has been corrected since, the earlier one is filled in for the software and the GPUs of its runs.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flopcast.base.bundled import lazily_bundled
from flopcast.job.validate import checked_value

_SGLANG_POLLING = "engines.sglang.defaults.0.poll_steps"  # row 0 of an engine's defaults is for the largest GPUs
# These have no range, so a calibration may hold only these very values.
EARLIER_SETTINGS: dict[str, Any] = {
    "stacks.deepspeed.kernels.fuses_pointwise": True,
    "stacks.deepspeed.kernels.unfused_rms_norm": False,
    "stacks.maxtext.kernels.full": "layer but qkv",
    "stacks.maxtext.kernels.static_expert_shapes": False,
    "stacks.maxtext.traffic.serial_collectives": False,
    "stacks.megatron.defaults.fp8_weights_under": [],
    "stacks.megatron.defaults.layer_graphs_on": [],
    "stacks.megatron.kernels.fused_softmax_keys": 0,
    "stacks.megatron-2021.kernels.fused_softmax_keys": 0,
    "stacks.megatron-2021.kernels.misaligned_bf16_on_vector_units": False,
    "stacks.nanotron.kernels.copies_for_attention": False,
    "stacks.torchtitan.defaults.loss_chunks": 1,
    "stacks.torchtitan.defaults.fused_cross_entropy": False,
    "stacks.torchtitan.defaults.compiled": False,
    "engines.vllm.memory.default_utilization": 0.9,
    "engines.vllm.defaults.0.max_batch_tokens": 8192,
    _SGLANG_POLLING: 20,
}
_EARLIER_FITS = {
    "stacks.deepspeed.memory.unfused_loss_bytes": 8.0,
    "stacks.deepspeed.traffic.dp_nics_per_domain": 0.862,
    "stacks.maxtext.kernels.weight_copy_bytes": 0.0,
    "stacks.maxtext.overlap.dp": 0.941,
    "stacks.nanotron.kernels.eager_traffic_ratio": 2.11,
    "stacks.nanotron.kernels.weight_copy_bytes": 6.54,
    "stacks.nanotron.kernels.launch_s": 7.61e-5,
    "stacks.nanotron.kernels.collective_launch_s": 1.13e-4,
    "stacks.nanotron.memory.allocator_slack": 0.134,
    "stacks.nanotron.memory.held_blocks_per_layer": 1.53,
    "stacks.nanotron.memory.in_flight_slack": 0.197,
    "stacks.nanotron.overlap.tp_chunked": 0.461,
}
_FLASH2 = "attention.kernels.flash2.efficiency"
# The software that an efficiency bears on, the architectures, the efficiency, and its earlier value.
_EARLIER_EFFICIENCIES = [
    ("deepspeed|nanotron", "hopper", _FLASH2, 0.227),
    ("deepspeed|nanotron|torchtitan", "ampere", _FLASH2, 0.7),
    ("deepspeed|nanotron|torchtitan", "blackwell", _FLASH2, 0.16),
    ("fsdp|maxtext", "ampere", "attention.kernels.cudnn.efficiency", 0.7),
    (".*", "geforce", "gemm.half.efficiency", 0.735),
    ("vllm|sglang|trtllm", "geforce", "gemm.half.efficiency", 0.735 / 0.8),  # engines' GEMMs took 0.8 of the time
    (".*", "geforce", "attention.kernels.serving.efficiency", 0.563),
    (".*", "geforce", "memory_efficiency", 0.853),
    (".*", "geforce", "gemm.half.fill_depth", 166.0),
    (".*", "geforce", "l2_bytes_per_flop", 0.0188),
    ("deepspeed|fsdp|nanotron|torchtitan|megatron", "blackwell", "host_time_ratio", 0.439),
    (".*", "cdna", "gemm.half.efficiency", 0.6),
    (".*", "cdna-4", "gemm.fp8.efficiency", 0.55),
    (".*", "cdna-4", "w_per_tflops", 1.2),
    ("megatron|torchtitan", "cdna", "attention.kernels.transformer-engine.efficiency", 0.4),
    ("deepspeed|nanotron|torchtitan", "cdna-4", _FLASH2, 0.2),
]
# Some GPUs have since been given a table of their own.
_SPLIT_OFF = {
    "architectures.ada.": ("architectures.geforce-ada.", "architectures.geforce-blackwell."),
    "architectures.tpu.": ("architectures.tpu-6.",),
    "fabrics.pcie.": ("fabrics.pcie-host.",),
    "fabrics.nvlink-4.": ("fabrics.nvlink-4-direct.",),
    "fabrics.infinity-fabric.": ("fabrics.infinity-fabric-mi200.",),
}
_HALVED_PEAK = re.compile(r"geforce-ada\.gemm\.fp8[\w-]*\.(grouped_)?efficiency$")  # the RTX 4090's, in fp8
# The active power that closes the gap between the two energy models, for Llama 8B and 70B at 4 to 64 clients.
_POWER_GAPS = {"hopper": 0.07, "blackwell": -0.05}
# The constants whose work a mechanism now does. A calibration may still hold them.
RETIRED = re.compile(r".+\.(power\.(base|products|memory)_share|kernels\.expert_bias_bytes|lockstep_share)$")
_UNFUSED_BIAS_BYTES = 86.6  # Megatron's `expert_bias_bytes`


def migrated_profile(profile: dict[str, Any]) -> dict[str, Any]:
    """Its `expert_bias_bytes` becomes the nearer of unfused and fused kernels for the experts' bias."""
    if not isinstance(kernels := profile.get("kernels"), Mapping) or "expert_bias_bytes" not in kernels:
        return profile
    size = checked_value(kernels["expert_bias_bytes"], float, "software.kernels.expert_bias_bytes")
    modules = dict.fromkeys(("expert_bias", "expert_clamp"), ".*" if size > _UNFUSED_BIAS_BYTES / 2 else "")
    kept = {key: value for key, value in kernels.items() if key != "expert_bias_bytes"}
    return profile | {"kernels": {"eager_modules": modules} | kept}


def migrated(constants: Mapping[str, float], runs: Sequence[tuple[str, str]], *, is_fitted: bool) -> dict[str, float]:
    """`runs` has the software and the GPU of each. A value that is added may lie outside its range."""
    gpus = lazily_bundled("hardware/gpus.toml")
    architectures = {gpu: gpus[name]["architecture"] for _, gpu in runs if (name := gpu.split(" ")[0]) in gpus}
    # A fit to memory or to energy alone lists no runs.
    stacks = {software for software, _ in runs} | {name.split(".")[1] for name in constants if is_fitted}
    added = {name: value for name, value in (EARLIER_SETTINGS | _EARLIER_FITS).items() if name.split(".")[1] in stacks}
    if not any(name == "sglang" and architectures.get(gpu, "").startswith("blackwell") for name, gpu in runs):
        added.pop(_SGLANG_POLLING, None)
    for software, gpu in runs:
        if re.match("vllm|sglang", software) and architectures.get(gpu) == "cdna-4":
            added[f"engines.{software}.on.cdna-4.products_ratio"] = 0.8
        for users, family, path, value in _EARLIER_EFFICIENCIES:
            if re.match(users, software) and architectures.get(gpu, "").startswith(family):
                added[f"architectures.{architectures[gpu]}.{path}"] = value
    if runs:
        constants = _with_queues(constants)
    for name, value in constants.items():
        added |= _in_split_tables(name, value)
        if name.endswith(".power.base_share"):
            share = 0.501 + (value - 0.63) / 0.83  # each from its built-in value; the new one leaves out idle power
            for architecture in architectures.values() or {gpu["architecture"] for gpu in gpus.values()}:
                added[f"architectures.{architecture}.active_power_share"] = share + _POWER_GAPS.get(architecture, 0)
    return added | {name: value for name, value in constants.items() if not name.endswith(".power.base_share")}


def _with_queues(constants: Mapping[str, float]) -> dict[str, float]:
    """Rings waited in no queue, but on EFA each step took its whole `large_hop_s`."""
    fabrics = {name.split(".")[1] for name in constants} & {"efa", "ethernet", "infiniband", "roce", "slingshot"}
    restated = {f"fabrics.{fabric}.queued_bytes": 0.0 for fabric in fabrics} | dict(constants)
    if "efa" in fabrics:
        step_s = restated.pop("fabrics.efa.large_hop_s", 3.57e-5)
        restated["fabrics.efa.queued_bytes"] = step_s * lazily_bundled("hardware/fabrics.toml")["efa"]["nic_bytes_s"]
    return restated


def _in_split_tables(name: str, value: float) -> Iterator[tuple[str, float]]:
    for table, new_tables in _SPLIT_OFF.items():
        if name.startswith(table) and not name.endswith("in_switch_efficiency"):  # the new links have no switch
            for new_name in (name.replace(table, new_table) for new_table in new_tables):
                yield new_name, 2 * value if _HALVED_PEAK.search(new_name) else value

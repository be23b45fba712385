"""The constants that the package's data files mark as fitted, with their physical bounds."""

from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from flopcast.bundled import ROOT, bundled

EFFICIENCY, SHARE = (0.3, 0.8, 1.0), (0.05, 0.6, 0.95)
# By the end of a constant's path: the least that is physically sensible, the prior, and the most.
BOUNDS = {
    "efficiency": EFFICIENCY,
    "memory_efficiency": (0.7, 0.88, 0.96),
    "decode_efficiency": (0.3, 0.88, 0.96),
    "gemm_floor_s": (1e-6, 2.5e-6, 8e-6),
    "split_s": (0.2e-6, 1.5e-6, 6e-6),
    "fill_depth": (16, 128, 1024),
    "last_wave_share": (0.3, 0.6, 1.0),
    "w_per_tflops": (0.4, 1.2, 3.0),
    "hbm_power_share": (0.05, 0.25, 0.6),
    "hot_power_ratio": (1.0, 1.1, 1.4),
    "burst_s": (2e-4, 5e-3, 0.1),
    "power_ratio": (0.4, 1.0, 1.5),
    "l2_bytes_per_flop": (0.004, 0.012, 0.05),
    "depth_s": (0.05e-9, 0.5e-9, 6e-9),
    "grouped_fill_depth": (16, 200, 2000),
    "expert_s": (1e-9, 2e-8, 1e-6),
    "grouped_efficiency": (0.2, 0.7, 1.0),
    "cast_efficiency": (0.15, 0.7, 1.0),
    "permute_efficiency": (0.1, 0.6, 1.0),
    "cast_floor_s": (0.5e-6, 2e-6, 8e-6),
    "routing_floor_s": (2e-6, 20e-6, 120e-6),
    "softmax_flops": (0.5, 6, 30),
    "tile_start_s": (0.2e-6, 2e-6, 12e-6),
    "memory_ramp_s": (1e-8, 0.5e-6, 1e-5),
    "decode_fp8_efficiency": (0.3, 0.85, 0.96),
    "tree_crowding": (0.01, 0.1, 1.0),
    "exponent_rate": (1.0, 1.8, 2.5),
    "transformer-engine.efficiency": (0.3, 0.7, 0.9),
    "hopper.attention.kernels.transformer-engine.efficiency": (0.75, 0.9, 1.0),
    "edge_keys": (32, 100, 512),
    "decode_split_s": (0.05e-6, 0.5e-6, 4e-6),
    "decode_fp8_floor_share": (0.4, 1.0, 1.5),
    "fp8_share": (0.4, 0.8, 1.0),
    "backward_share": (0.4, 0.85, 1.2),
    "rope_flops": (5, 100, 600),
    "serving_floor_s": (3e-6, 12e-6, 80e-6),
    "decode_floor_s": (3e-6, 9e-6, 80e-6),
    "decode_item_s": (0.05e-6, 1e-6, 10e-6),
    "decode_key_s": (1e-9, 10e-9, 100e-9),
    "decode_compute_efficiency": (0.05, 0.4, 0.9),
    "flash2.efficiency": (0.2, 0.45, 0.9),
    "triton.efficiency": (0.15, 0.35, 0.7),
    **{f"cast_ratio.{kind}": (0.7, 1.3, 3.0) for kind in ("fp8", "fp8-rowwise", "mxfp8", "fp4")},
    "launches_per_cast": (1.0, 1.5, 3.0),
    "autograd_launch_s": (5e-6, 40e-6, 100e-6),
    "attention_call_s": (10e-6, 80e-6, 200e-6),
    "collective_call_s": (10e-6, 40e-6, 100e-6),
    "small_efficiency": (0.02, 0.4, 0.95),
    "all_to_all_efficiency": EFFICIENCY,
    "in_switch_efficiency": (0.55, 0.65, 1.0),
    "floor_s": (2e-6, 12e-6, 150e-6),
    "small_hop_s": (0.2e-6, 2e-6, 40e-6),
    "large_hop_s": (0.5e-6, 8e-6, 80e-6),
    "large_start_s": (1e-6, 20e-6, 300e-6),
    "ramp_s": (1e-8, 1e-6, 1e-4),
    **{f"nvlink-{each}.large_hop_s": (0.5e-6, 3e-6, 6e-6) for each in (3, 4, 5)},
    "slingshot.efficiency": (0.8, 0.9, 0.97),
    "own_copy_share": (0.02, 0.3, 1.0),
    "host_link_share": (0.3, 0.6, 0.9),
    "eager_traffic_ratio": (1.0, 1.4, 3.0),
    "unfused_loss_traffic_bytes": (10.0, 30.0, 60.0),
    "weight_copy_bytes": (6.0, 20.0, 50.0),
    "routing_s": (0.1e-3, 1e-3, 4e-3),
    "expert_launch_s": (1e-6, 10e-6, 40e-6),
    "launch_s": (10e-6, 60e-6, 200e-6),
    "collective_launch_s": (10e-6, 100e-6, 400e-6),
    **dict.fromkeys(("tp_chunked", "tp_backward", "cp_ring", "dp"), SHARE),
}


class Constant(NamedTuple):
    file: str
    path: tuple[str, ...]

    @property
    def home(self) -> str:
        """The architecture, fabric, library or stack that it belongs to."""
        return Path(self.file).stem if "profiles" in self.file else self.path[0]

    @property
    def bounds(self) -> tuple[float, float, float]:
        endings = (".".join(self.path[start:]) for start in range(len(self.path)))
        return next(BOUNDS[each] for each in endings if each in BOUNDS)

    def set_in(self, root: Any, value: float) -> None:
        reduce(lambda table, key: table[key], self.path[:-1], root)[self.path[-1]] = value

    def apply(self, value: float) -> None:
        """For this process only."""
        self.set_in(bundled(self.file), value)


def data_files() -> dict[str, tomlkit.TOMLDocument]:
    paths = sorted([*ROOT.glob("hardware/*.toml"), *ROOT.glob("software/**/*.toml")])
    return {path.relative_to(ROOT).as_posix(): tomlkit.parse(path.read_text()) for path in paths}


def marked(mark: str) -> list[Constant]:
    found = []
    for file in data_files():
        table: tuple[str, ...] = ()
        for line in (ROOT / file).read_text().splitlines():
            if line.startswith("["):
                table = tuple(line[1 : line.index("]")].split("."))
            elif line.endswith(f" # {mark}") and table != ("evidence",):
                found.append(Constant(file, (*table, line.split(" = ")[0])))
    return found


def store(values: dict[Constant, Any]) -> None:
    documents = data_files()
    for constant, value in values.items():
        constant.set_in(documents[constant.file], float(f"{value:.3g}") if isinstance(value, float) else value)
    for file in {constant.file for constant in values}:
        (ROOT / file).write_text(tomlkit.dumps(documents[file]))


def lineage(file: str, name: str) -> set[str]:
    """A table, and those that it takes keys from."""
    like = bundled(file)[name].get("like")
    return {name} | (lineage(file, like) if like else set())

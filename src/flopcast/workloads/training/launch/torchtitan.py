"""What torchtitan refuses, beyond the `launch` table of its profile. Read in releases 0.4.0 and 0.2.2."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flopcast.base.bundled import bundled, derived, entry
from flopcast.base.notes import Notes
from flopcast.models.nearest import EXTRA_TOKENS, differences
from flopcast.models.sources import load_model, presets
from flopcast.models.spec import ModelSpec, Tower
from flopcast.workloads.training.launch.generic import Obstacle
from flopcast.workloads.training.legality import Rule
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.workload import Workload

EARLIER, NEWEST = 0.2, 0.4
_MODELS = "models/torchtitan.toml"
_BLOCKS = {"mxfp8": 32, "nvfp4": 128}  # each GPU's part of a weight matrix is whole blocks of this width
# The types of the weights, the master copy and the moments that it can keep.
_STATES = (("fp32", "none", "fp32"), ("bf16", "none", "bf16"), ("fp32", "none", "bf16"))


def contexts() -> dict[str, int]:
    """The longest sequence of each module that can be exported."""
    return dict(bundled(_MODELS)["contexts"])


def flavor_config(name: str, flavor: str) -> dict[str, Any] | None:
    flavors = {flavor.lower(): keys for flavor, keys in bundled(_MODELS)["flavors"].get(name, {}).items()}
    if (keys := flavors.get(flavor.lower())) is None:
        return None
    config = entry(presets(), keys["preset"]) | keys
    return {"_name_or_path": f"{name} {flavor}"} | {k: v for k, v in config.items() if k not in ("preset", "hub_id")}


def flavor_of(spec: ModelSpec) -> tuple[str, str] | None:
    """The module and the flavor that define this network."""
    alike = ((flavor, tower) for flavor, tower in _flavors().items() if tower.width == spec.main.width)
    return next((flavor for flavor, tower in alike if differences(tower, spec.main).keys() <= {EXTRA_TOKENS}), None)


@derived
def _flavors() -> dict[tuple[str, str], Tower]:
    names = ((name, flavor) for name in contexts() for flavor in bundled(_MODELS)["flavors"][name])
    return {flavor: load_model(flavor_config(*flavor) or {}, Notes()).spec.main for flavor in names}


def obstacles(work: Workload) -> Iterator[Obstacle]:
    train, is_earlier = work.train, work.machine.stack.launch.release == EARLIER
    if (flavor := flavor_of(work.model.spec)) is None:
        yield Obstacle("model", f"it is none of its flavors of {', '.join(contexts())}, so write its definition")
    elif is_earlier and flavor[1] in ("1B", "3B"):
        yield Obstacle("model", f"release {EARLIER} has no {' '.join(flavor)}; use bf16, and leave loss_chunks out")
    elif not is_earlier and train.seq_len > (most := contexts()[flavor[0]]):
        yield Obstacle("train.seq_len", f"its {flavor[0]} has {most:,} positions; lower it")
    if work.machine.cluster.chip.architecture.needs_xla:
        yield Obstacle("system.gpu", "it needs CUDA or ROCm; use maxtext")
    if train.precision == "fp16":
        yield Obstacle("train.precision", "it has no fp16; use bf16, on a GPU that has it")
    if train.optimizer != "adam":
        yield Obstacle("train.optimizer", f"only its AdamW is written, not {train.optimizer}; use adam")
    if (train.weight_dtype, train.master_dtype, train.optimizer_dtype) not in _STATES[: 2 if is_earlier else None]:
        way_out = "leave out master_dtype, and set weight_dtype and optimizer_dtype both to fp32 or both to bf16"
        yield Obstacle("train.weight_dtype", f"it has no such mix of types; {way_out}")
    if train.grad_dtype == "fp16" or (is_earlier and train.grad_dtype != "fp32"):
        yield Obstacle("train.grad_dtype", f"it does not reduce gradients in {train.grad_dtype}; use fp32")
    lacking = {
        "attention": (train.attention != "flash", "it has no unfused attention"),
        "attention_dtype": (train.attention_dtype, "its attention is in 16 bits"),
        "dropout": (train.dropout, "its models have no dropout"),
        "clip_gradients": (not train.clip_gradients, "it always clips"),
        "capacity_factor": (work.model.has_experts and train.capacity_factor, "its router drops no tokens"),
        "frozen_dtype": (train.frozen_dtype not in (None, "bf16"), "it does not quantise frozen weights"),
    }
    yield from (Obstacle(f"train.{name}", f"{why}; leave it out") for name, (is_set, why) in lacking.items() if is_set)
    yield from _earlier_obstacles(work) if is_earlier else _newest_obstacles(work)


def _earlier_obstacles(work: Workload) -> Iterator[Obstacle]:
    train, newest = work.train, "use bf16, and leave loss_chunks out"
    if train.precision in _BLOCKS:
        yield Obstacle("train.loss_chunks", f"{train.precision} is written only for release {NEWEST}; leave it out")
    if train.loss_chunks != 1:
        yield Obstacle("train.loss_chunks", f"release {EARLIER} has no chunks; use bf16, or leave it out")
    if train.lora_rank:
        yield Obstacle("train.lora_rank", f"release {EARLIER} has no LoRA; {newest}")
    if work.model.spec.main.extra_tokens:
        way_out = "set model.num_nextn_predict_layers to 0"
        yield Obstacle("model", f"release {EARLIER} has no multi-token prediction; {way_out}")


def _newest_obstacles(work: Workload) -> Iterator[Obstacle]:
    name, chip = work.recipe.name, work.machine.cluster.chip
    if name.startswith("fp8"):
        yield Obstacle("train.precision", f"release {NEWEST} has no {name}; use torchtitan@{EARLIER}")
    if name in _BLOCKS and not chip.architecture.name.startswith("blackwell"):
        yield Obstacle("train.precision", f"its {name} needs NVIDIA's Blackwell; use bf16")
    widths = ("embed", "ffn", "expert_ffn", "shared_ffn", "q_rank")
    sizes = work.model.sizes
    joined = sizes.get("kv_rank", 0) + sizes.get("rope_dim", 0)  # one matrix makes the latent and the key's position
    if name in _BLOCKS and (
        odd := [each for each in (*map(sizes.get, widths), joined) if each and each % _BLOCKS[name]]
    ):
        yield Obstacle(
            "train.precision", f"under {name}, the width {odd[0]} must be a multiple of {_BLOCKS[name]}; use bf16"
        )
    if work.train.lora_rank and work.train.weight_dtype == "bf16":
        yield Obstacle("train.weight_dtype", "under LoRA the export chooses the types; leave them out")


def split_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    is_piped = plans.pp > 1
    yield Rule(is_piped & work.model.spec.main.is_tied, "it has no pipeline for tied embeddings")
    yield Rule(
        is_piped & plans.uses("schedule", "1f1b") & (plans.micro_batches(work.global_batch) < plans.pp),
        "its 1f1b needs at least pp {pp} micro-batches",
    )
    if work.machine.stack.launch.release == EARLIER:
        yield from _earlier_rules(work, plans)
    else:
        yield from _newest_rules(work, plans)


def _earlier_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    is_latent, said, has_tp = "kv_rank" in work.model.sizes, f"release {EARLIER}", plans.tp > 1
    yield Rule(has_tp & (plans.sequence_parallel == 0), f"in {said}, tp needs sequence_parallel")
    yield Rule((plans.cp > 1) & (is_latent or work.model.spec.main.has_sinks), f"{said} has no cp for this model")
    if is_latent and work.recipe.name == "fp8-tensorwise":
        yield Rule(has_tp, f"{said} has no tp for this model in fp8-tensorwise")
    if work.train.moe_dispatch == "deepep":
        yield Rule((plans.expert_tp > 1) | (not is_latent), f"{said} has deepep only for DeepSeek, at expert_tp 1")
    if work.model.has_experts and work.recipe.weight:
        yield Rule(plans.pp * plans.cp > 1, f"{said} has no pp or cp for experts in fp8")


def _newest_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    sizes, chunks = work.model.sizes, work.train.loss_chunks or 1
    tokens = plans.micro_batch * work.seq_len // plans.cp
    yield Rule(tokens % chunks != 0, f"the tokens of a micro-batch do not divide into loss_chunks {chunks}")
    yield Rule(
        (plans.pp > 1) & bool(work.model.spec.main.extra_tokens), "it has no pipeline under multi-token prediction"
    )
    if work.model.has_experts:
        yield Rule(plans.ep < plans.tp, "it needs ep of at least tp {tp}")
    if work.model.spec.main.has_sinks:
        yield Rule(
            (plans.cp > 1) & plans.uses("cp_style", "all-to-all"), "it has no all-to-all cp with attention sinks"
        )
    if block := _BLOCKS.get(work.recipe.name):
        # A width that no plan can hold is an obstacle, and must not leave a search without plans.
        for width in (sizes[dim] for dim in ("ffn", "shared_ffn") if dim in sizes and sizes[dim] % block == 0):
            yield Rule(
                width % (block * plans.tp) != 0, f"the MLP width {width} is not a multiple of {block} x tp {{tp}}"
            )


def sharding_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    shards, has_replicas = np.where(plans.zero > 0, plans.shard_group, 1), plans.replicas > 1
    yield Rule(has_replicas & (plans.dp_overlap == 0), "FSDP2 always has dp_overlap")
    yield Rule(shards % plans.cp != 0, "it always shards over all of cp {cp}")
    yield Rule(has_replicas & (plans.zero > 0) & (shards == 1), "a shard_group of 1 is its zero 0")
    if work.model.has_experts:
        yield Rule(shards * plans.tp % plans.ep != 0, "ep {ep} must divide the GPUs that share one sharded copy")
    if work.machine.stack.launch.release == EARLIER:
        is_split = (plans.tp * plans.ep > 1) | (plans.offload > 0)
        yield Rule(has_replicas & (plans.zero == 0) & is_split, f"in release {EARLIER}, zero 0 is plain DDP")
        yield Rule((plans.offload > 0) & ~has_replicas, f"in release {EARLIER}, offload needs FSDP, and so dp or cp")

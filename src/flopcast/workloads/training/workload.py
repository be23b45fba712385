"""Everything about a training job except its plan."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from flopcast.base.num import Array
from flopcast.cost.passes import Machine
from flopcast.job.schema import Optimizer, Train
from flopcast.models.flops import Flops, block_flops, model_flops
from flopcast.models.model import Model
from flopcast.precision.recipe import Format, Recipe
from flopcast.software.profile import RecomputePolicy
from flopcast.workloads.training.batching import PAIRED, Batching, mean_example, row_tokens
from flopcast.workloads.training.pipeline import split_by_weights
from flopcast.workloads.training.trainer import TrainerRun

WEIGHT_BYTES = 2.0  # of the 16-bit copy that kernels read


class FrozenModel(NamedTuple):
    work: "Workload"
    passes: int  # forward, for each micro-batch
    has_own_weights: bool
    is_precomputed: bool = False  # its passes run over the dataset once, before training

    @property
    def passes_in_step(self) -> int:
        return 0 if self.is_precomputed else self.passes


class Workload(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    model: Model
    model_type: str  # as in its config
    train: Train  # resolved, without the fields that only concern a whole run
    machine: Machine
    seq_len: int
    global_batch: int
    attention: Literal["flash", "unfused"]
    recipe: Recipe  # of the layers' GEMMs; the LM head and attention stay in 16 bits
    state_bytes: Mapping[str, float]  # per parameter: weights, gradients, master and moments
    optimizer: Optimizer
    frozen_format: Format | None  # under LoRA, that of the layers' own weights
    expert_imbalance: float  # the load of the busiest GPU's experts, over the mean
    capacity_factor: float | None  # every expert is padded or cut to this share of the mean load
    host_memory_bytes_s: float  # each GPU's share
    loss_peak_bytes: float  # per logit
    compiled: bool
    clip_gradients: bool
    headroom_bytes: float  # memory that a plan must leave free
    trainer: TrainerRun | None = None  # under the Hugging Face Trainer
    batching: Batching | None = None  # where the examples differ in length
    frozen: tuple[FrozenModel, ...] = ()
    tuned: tuple[str, ...] = ()  # the fields of `train` whose default a plan may rule out, as choices.py explains

    @cached_property
    def priced(self) -> dict[tuple[int, ...], Any]:
        """The blocks' costs for single plans so far. Most plans of a job share them with many others."""
        return {}

    @property
    def sequences_per_row(self) -> int:
        """Batches count pairs where examples are pairs."""
        return 2 if self.train.objective in PAIRED else 1

    @cached_property
    def step_tokens(self) -> float:
        """Without padding."""
        tokens = row_tokens(self.batching) if self.batching else self.sequences_per_row * self.seq_len
        return self.global_batch * tokens

    @cached_property
    def flops(self) -> Flops:
        if not self.batching:
            return model_flops(self.model, self.seq_len)
        tokens, span = mean_example(self.batching)
        attention = model_flops(self.model, round(span)).attention
        return model_flops(self.model, max(1, round(tokens / self.sequences_per_row)))._replace(attention=attention)

    @cached_property
    def flops_per_token(self) -> float:
        in_step = ((model.passes_in_step, model.work.flops) for model in self.frozen)
        return self.flops.training + sum(passes * (flops.matmul + flops.attention) for passes, flops in in_step)

    @cached_property
    def parameters(self) -> dict[str, int]:
        count = self.model.parameters
        return {"all": count(), "active": count(active=True), "trained": count(trained=True)}

    @property
    def has_frozen_weights(self) -> bool:
        return self.frozen_format is not None or bool(self.train.frozen_towers)

    @cached_property
    def trains_head(self) -> bool:
        return any(not weight.frozen and weight.has("vocab") for weight in self.model.blocks[-1].weights)

    @cached_property
    def trained_tensors(self) -> Array:
        """In each block, as a column."""
        return np.array([[sum(not weight.frozen for weight in block.weights)] for block in self.model.blocks], float)

    @property
    def layers(self) -> int:
        return len(self.model.layers)

    @cached_property
    def layer_flops(self) -> tuple[float, ...]:
        """The FLOPs of each layer in turn, and then of the LM head."""
        flops = [block_flops(self.model, block, self.seq_len).training for block in self.model.blocks]
        return tuple(flops[index] for index in (*self.model.layers, -1))

    def own_split(self, pp: int) -> tuple[int, ...] | None:
        """The layers on each GPU, if the software chooses them."""
        chooses = self.machine.stack.launch.splits_by_weights and not self.model.is_traced
        return split_by_weights(self.model.sizes, self.layers, pp) if chooses else None

    @property
    def frozen_bytes(self) -> float | None:
        form = self.frozen_format
        return form.bits / 8 + form.scale_bytes / max(1, form.block[1]) if form else None

    @property
    def loaded_bytes(self) -> float:
        """Per frozen parameter that is never quantised, such as those of the embedding and the LM head."""
        return 4.0 if self.trainer and self.train.weight_dtype == "fp32" else WEIGHT_BYTES

    @property
    def gradient_bytes(self) -> float:
        return self.state_bytes["gradients"]

    @property
    def selective(self) -> RecomputePolicy:
        kernels = self.machine.stack.kernels
        return (self.model.has_experts and kernels.selective_with_experts) or kernels.selective

    @property
    def gathers_quantised(self) -> bool:
        return self.recipe.name in self.machine.stack.traffic.gathered_recipes

    @property
    def quantised_weight_bytes(self) -> float:
        """For each weight that the recipe covers, in the copies that its GEMMs read.

        The backward pass needs a transposed copy, except where Blackwell has one scale for the whole tensor.
        """
        if not (form := self.recipe.weight):
            return 0.0
        is_blackwell = "blackwell" in self.machine.cluster.chip.architecture.name
        return form.bits / 8 * (1 if is_blackwell and self.recipe.name == "fp8-tensorwise" else 2)

    @cached_property
    def quantised_shares(self) -> Array:
        """The share of each block's trained weights that the recipe covers, as a column. Routed experts are apart."""
        shares, width = [], self.model.width
        for block in self.model.blocks:
            own = [weight for weight in block.weights if not (weight.frozen or weight.is_routed)]
            covered = {op.inputs[1] for op, _ in block.ops if op.kind == "einsum" and not op.precise}
            shares.append([sum(map(width, covered.intersection(own))) / max(1, sum(map(width, own)))])
        return np.array(shares)

    @property
    def gathers_fp8_weights(self) -> bool:
        """Each GPU then casts only its own shard. mxfp8's two copies are cast after a gather in 16 bits."""
        return self.train.weight_dtype == "fp8" and self.recipe.gemm != "mxfp8"

    @property
    def gathered_weight_bytes(self) -> float:
        """Stacks that keep fp32 weights cast them before they are gathered, and may as well cast them to fp8."""
        casts_first = self.state_bytes["weights"] > WEIGHT_BYTES
        return 1.0 if casts_first and self.gathers_quantised else min(WEIGHT_BYTES, self.state_bytes["weights"])

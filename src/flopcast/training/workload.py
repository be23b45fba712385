"""Everything about a training job except its plan."""

from collections.abc import Mapping

from msgspec import Struct

from flopcast.cost.block import Machine
from flopcast.job.schema import Attention
from flopcast.models.model import Model
from flopcast.precision.recipe import Recipe

WEIGHT_BYTES = 2.0  # of the 16-bit copy that kernels read


class Workload(Struct, frozen=True, kw_only=True, eq=False):
    model: Model
    machine: Machine
    seq_len: int
    global_batch: int
    attention: Attention
    recipe: Recipe  # of the layers' linear products; the head and attention stay in 16 bits
    state_bytes: Mapping[str, float]  # per parameter: weights, gradients, master and moments
    loss_peak_bytes: float  # per logit
    compiled: bool
    clip_gradients: bool
    headroom_bytes: float  # memory that a plan must leave free

    @property
    def layers(self) -> int:
        return len(self.model.layers)

    @property
    def gradient_bytes(self) -> float:
        return self.state_bytes["gradients"]

    @property
    def gathers_low(self) -> bool:
        return self.recipe.gathers_low and self.machine.stack.traffic.gathers_low_precision

    @property
    def gathered_weight_bytes(self) -> float:
        """Stacks that keep fp32 weights cast them before they are gathered, and may as well cast them to fp8."""
        casts_first = self.state_bytes["weights"] > WEIGHT_BYTES
        return 1.0 if casts_first and self.gathers_low else min(WEIGHT_BYTES, self.state_bytes["weights"])

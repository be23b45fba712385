"""Everything about a training job except its plan."""

from msgspec import Struct

from flopcast.cost.block import Machine
from flopcast.job.schema import Attention
from flopcast.models.model import Model

WEIGHT_BYTES = 2.0  # of the 16-bit copy that kernels read and ZeRO gathers


class Workload(Struct, frozen=True, kw_only=True, eq=False):
    model: Model
    machine: Machine
    seq_len: int
    global_batch: int
    attention: Attention
    gradient_bytes: float  # per parameter, as gradients are reduced
    loss_peak_bytes: float  # per logit
    compiled: bool
    clip_gradients: bool

    @property
    def layers(self) -> int:
        return len(self.model.layers)

"""What is left for the KV cache, as each engine works it out."""

from collections import Counter
from math import floor, inf
from typing import NamedTuple

from flopcast.num import GIB
from flopcast.serving.caches import Footprint, footprint
from flopcast.serving.replica import Replica

BLOCK_TOKENS = 16


class Memory(NamedTuple):
    """Of the GPU that holds the fewest tokens."""

    weights_bytes: float
    working_bytes: float  # activations, and memory outside the framework
    pool_bytes: float  # negative if the rest is already too much
    request: Footprint  # what a request takes of the pool

    @property
    def tokens(self) -> int:
        """As engines log it: every layer is charged in full, windowed or not."""
        token_bytes = self.request.full_bytes + self.request.windowed_bytes
        return max(0, int(self.pool_bytes / token_bytes) // BLOCK_TOKENS * BLOCK_TOKENS) if token_bytes else 0

    def requests(self, tokens: float) -> int:
        return max(0, floor(self.pool_bytes / max(1.0, self.request.bytes(tokens))))

    @property
    def longest_context(self) -> float:
        request = self.request
        if self.pool_bytes < request.bytes(request.window):
            return max(0, (self.pool_bytes - request.state_bytes) // max(1.0, request.bytes(1) - request.state_bytes))
        left_bytes = self.pool_bytes - request.fixed_bytes(request.window)
        return left_bytes // request.full_bytes if request.full_bytes else inf


def memory_of(
    replica: Replica, utilization: float, batch_tokens: int, batch_size: int, headroom_bytes: float
) -> Memory:
    model, degrees, rules = replica.model, replica.degrees, replica.engine.memory
    programs, sizes, layers = replica.programs, replica.sizes(), len(model.layers)
    working_bytes = (
        GIB * (rules.fixed_gib + rules.multi_gpu_gib * (degrees.gpus > 1) + rules.experts_gib * model.has_experts)
        + rules.logit_bytes * batch_size * model.sizes["vocab"]
        + rules.routed_bytes
        * batch_tokens
        * degrees.attention_ranks
        * model.sizes["embed"]
        * model.sizes.get("top_k", 0)
        + rules.activation_bytes * batch_tokens * model.sizes["embed"]
    )
    total_bytes, stages = replica.cluster.chip.process_memory_bytes - headroom_bytes, []
    for stage in range(degrees.pp):
        held = Counter(model.layers[stage * layers // degrees.pp : (stage + 1) * layers // degrees.pp])
        is_last = stage == degrees.pp - 1
        held[model.layers[-1]] += replica.draft.layers * is_last
        request = footprint(replica, ((programs[index], count) for index, count in held.items()))
        if not rules.frees_windows:
            request = Footprint(request.full_bytes + request.windowed_bytes, state_bytes=request.state_bytes)
        held.update({0: int(stage == 0), len(programs) - 1: int(is_last)})
        weights_bytes = sum(
            count * float(sizes.bytes(each for each in programs[index].weights if stage or not each.value.tied))
            for index, count in held.items()
        )
        if rules.utilization_of == "all":
            pool_bytes = utilization * total_bytes - weights_bytes - working_bytes
        else:
            free_bytes = total_bytes - weights_bytes - working_bytes
            pool_bytes = min(free_bytes, utilization * free_bytes)
        stages.append(Memory(weights_bytes, working_bytes, pool_bytes, request))
    return min(
        stages, key=lambda each: (each.pool_bytes / max(1.0, each.request.bytes(batch_tokens)), -each.weights_bytes)
    )

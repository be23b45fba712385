"""Which blocks each rank of a pipeline holds."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct

from flopcast.job.schema import Schedule
from flopcast.num import Array
from flopcast.training.schedules import most_in_flight


class Pipeline(Struct, frozen=True, eq=False):
    """Arrays end in one column per distinct block of the model: the embedding, the layers, the head."""

    schedule: Schedule
    blocks: Array  # [chunk, rank, block]: how many of each
    in_flight: Array  # [rank, block]: the most micro-batches whose activations are held at once, in a long step

    @property
    def chunks(self) -> int:
        return int(self.blocks.shape[0])

    @property
    def pp(self) -> int:
        return int(self.blocks.shape[1])

    @property
    def rank_blocks(self) -> Array:
        return np.asarray(self.blocks.sum(axis=0))

    @property
    def rank_layers(self) -> Array:
        return np.asarray(self.rank_blocks[:, 1:-1].sum(axis=1))

    def telling_ranks(self) -> tuple[Array, Array]:
        """Among ranks with the same blocks, the first needs the most memory and the last waits the longest."""
        first: dict[bytes, int] = {}
        last: dict[bytes, int] = {}
        for rank in range(self.pp):
            first.setdefault(self.blocks[:, rank].tobytes(), rank)
            last[self.blocks[:, rank].tobytes()] = rank
        return np.array(list(first.values())), np.array(sorted({0, *last.values()}))


def even_split(layers: int, pp: int, head_layers: int = 0) -> tuple[int, ...]:
    """Spare layers go to the middle: the last rank has the head, and the first the embedding and most activations."""
    each, spare = divmod(layers + head_layers, pp)
    if each < head_layers:
        return (*even_split(layers, pp - 1), 0)
    first_heavy = 1 if spare < pp - 1 else 0
    return (*(each + (first_heavy <= rank < first_heavy + spare) for rank in range(pp - 1)), each - head_layers)


def pipeline_of(layers: tuple[int, ...], plan: Mapping[str, Any], stage_layers: Sequence[int] | None) -> Pipeline:
    """`plan` is one row of Plans."""
    split = tuple(stage_layers or even_split(len(layers), plan["pp"], plan["head_layers"]))
    # A single stage runs each micro-batch forward and backward in turn, whatever the schedule.
    return _pipeline(layers, plan["schedule"] if len(split) > 1 else "1f1b", plan["virtual_stages"], split)


@lru_cache(maxsize=512)
def _pipeline(layers: tuple[int, ...], schedule: Schedule, chunks: int, stage_layers: tuple[int, ...]) -> Pipeline:
    each, spare = np.divmod(stage_layers, chunks)
    counts = each + (np.arange(chunks)[:, None] < spare)
    # The lighter chunks are those beside the embedding and the head. The last gives up all that its rank is short of.
    counts[:, 0] = counts[::-1, 0]
    before_head = np.minimum(np.cumsum(counts.max(axis=1)), stage_layers[-1])
    counts[:, -1] = np.diff(before_head, prepend=0)
    blocks = np.zeros((counts.size, max(layers) + 2))
    np.add.at(blocks, (np.repeat(np.arange(counts.size), counts.ravel()), np.array(layers)), 1)
    blocks[0, 0] = blocks[-1, -1] = 1
    blocks = blocks.reshape(*counts.shape, -1)

    in_flight = np.empty(blocks.shape[1:])
    in_flight[:, 1:-1] = (most_in_flight(schedule, counts) / np.maximum(1, stage_layers))[:, None]
    for end in (0, -1):
        in_flight[:, end] = most_in_flight(schedule, blocks[..., end])
    return Pipeline(schedule, blocks, in_flight)

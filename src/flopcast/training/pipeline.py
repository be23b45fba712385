"""Which blocks each rank of a pipeline holds."""

from collections.abc import Sequence
from functools import lru_cache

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


def even_split(layers: int, pp: int) -> tuple[int, ...]:
    """Spare layers go to the middle: the last rank has the head, and the first the embedding and most activations."""
    each, spare = divmod(layers, pp)
    first_heavy = 1 if spare < pp - 1 else 0
    return tuple(each + (first_heavy <= rank < first_heavy + spare) for rank in range(pp))


def pipeline_of(
    layers: tuple[int, ...], schedule: Schedule, pp: int, chunks: int, stage_layers: Sequence[int] | None
) -> Pipeline:
    return _pipeline(layers, schedule, chunks, tuple(stage_layers or even_split(len(layers), pp)))


@lru_cache(maxsize=256)
def _pipeline(layers: tuple[int, ...], schedule: Schedule, chunks: int, stage_layers: tuple[int, ...]) -> Pipeline:
    each, spare = np.divmod(stage_layers, chunks)
    counts = each + (np.arange(chunks)[:, None] < spare)
    counts[:, 0] = counts[::-1, 0]  # the lighter chunks are those beside the embedding and the head
    blocks = np.zeros((counts.size, max(layers) + 2))
    np.add.at(blocks, (np.repeat(np.arange(counts.size), counts.ravel()), np.array(layers)), 1)
    blocks[0, 0] = blocks[-1, -1] = 1
    blocks = blocks.reshape(*counts.shape, -1)

    in_flight = np.empty(blocks.shape[1:])
    in_flight[:, 1:-1] = (most_in_flight(schedule, counts) / np.maximum(1, stage_layers))[:, None]
    for end in (0, -1):
        in_flight[:, end] = most_in_flight(schedule, blocks[..., end])
    return Pipeline(schedule, blocks, in_flight)

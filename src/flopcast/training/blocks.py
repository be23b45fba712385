"""Block costs for many plans. A block is priced once for each distinct combination of what it depends on."""

import numpy as np
from msgspec import Struct, structs

from flopcast.cost.block import PARTS, BlockCost, Pricer
from flopcast.cost.sizes import Sizes
from flopcast.lower.lowering import lower
from flopcast.lower.placement import Layout
from flopcast.num import Array
from flopcast.training.plans import CHOICES, Plans, code, distinct_rows, numbers
from flopcast.training.workload import Workload

_FIELDS = BlockCost.__struct_fields__


class BlockTable(Struct, frozen=True, eq=False):
    costs: Array  # [field of BlockCost, block, combination]
    parts_s: Array  # [part, block, combination]
    combination: Array  # of each plan

    def take(self, plans: Array | list[int]) -> "BlockTable":
        return BlockTable(self.costs, self.parts_s, self.combination[plans])

    def block_costs(self) -> BlockCost[Array]:
        """Each field is an array [block, plan]."""
        return BlockCost(**dict(zip(_FIELDS, self.costs.take(self.combination, axis=2), strict=True)))


def price_blocks(work: Workload, plans: Plans) -> BlockTable:
    # An axis of size 1 moves nothing, whatever its style.
    style = np.where(plans.cp > 1, plans.cp_style, code("cp_style", "ring"))
    layouts = style * 2 + plans.sequence_parallel
    rows, combination = distinct_rows(layouts, plans.tp, plans.cp, plans.micro_batch, plans.tp_overlap, plans.recompute)
    distinct, blocks = plans.take(rows), work.model.blocks
    costs = np.empty((len(_FIELDS), len(blocks), len(rows)))
    parts_s = np.empty((len(PARTS), len(blocks), len(rows)))
    for layout_code in set(layouts[rows].tolist()):
        members = np.flatnonzero(layouts[rows] == layout_code)
        group = distinct.take(members)
        layout = _layout(work, layout_code // 2, bool(layout_code % 2))
        at_ends = structs.replace(layout, recipe=None)
        dims = {**work.model.sizes, "seq": work.seq_len, "batch": numbers(group.micro_batch)}
        degrees = {"dp": 1.0, "tp": numbers(group.tp), "cp": numbers(group.cp)}
        pricer = Pricer(work.machine, Sizes(dims, degrees), numbers(group.tp_overlap))
        chosen = {mode: group.uses("recompute", mode) for mode in CHOICES["recompute"] if mode != "none"}
        recompute = {mode: numbers(mask) for mode, mask in chosen.items() if mask.any()}
        for index, block in enumerate(blocks):
            is_layer = 0 < index < len(blocks) - 1
            cost, parts = pricer.price(lower(block, layout if is_layer else at_ends), recompute if is_layer else {})
            for table, values in ((costs, structs.astuple(cost)), (parts_s, parts.values())):
                for row, value in zip(table, values, strict=True):
                    row[index, members] = value
    return BlockTable(costs, parts_s, combination)


def _layout(work: Workload, cp_style: int, sequence_parallel: bool) -> Layout:
    kernels = work.machine.stack.kernels
    return Layout(
        sequence_parallel=sequence_parallel,
        cp_style=CHOICES["cp_style"][cp_style],
        attention=work.attention,
        merges_projections=kernels.merges_projections,
        fuses_pointwise=kernels.fuses_pointwise or work.compiled,
        keeps_gathered_inputs=kernels.keeps_gathered_inputs,
        selective=kernels.selective,
        full=kernels.full,
        recipe=work.recipe if work.recipe.weight else None,
        fuses_casts=work.compiled and work.machine.runtime.library.fuses_casts,
        gathers_low=work.gathers_low,
    )

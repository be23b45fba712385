"""Block costs for many plans. A block is priced once for each distinct combination of what it depends on."""

import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from msgspec import Struct, structs

from flopcast.base.num import Array, Num, ceil_div, minimum, stacked
from flopcast.cost.block import BlockCost, PricedBlock, Pricer
from flopcast.cost.experts import busiest_rank
from flopcast.cost.passes import PARTS, BlockMesh
from flopcast.cost.sizes import Sizes
from flopcast.graph.core import DTYPE_BYTES
from flopcast.lower.lowering import lower
from flopcast.lower.placement import EXPERT_AXES, Layout
from flopcast.software.eager import eager_modules
from flopcast.workloads.training.batching import BINS, Batching, Shape, micro_batches
from flopcast.workloads.training.choices import is_ruled_out
from flopcast.workloads.training.encoders import EncoderBlock, price_encoders
from flopcast.workloads.training.plans import CHOICES, INSIDE, Plans, Rows, code, distinct_rows, numbers
from flopcast.workloads.training.ranks import MeshAxis, group_along
from flopcast.workloads.training.workload import Workload

_FIELDS = BlockCost.__struct_fields__
_IS_TIME = np.array([field.endswith("_s") for field in _FIELDS])[:, None, None]
_LAID_OUT_BY = ("cp_style", "sequence_parallel", "tp_style")
_PRICED_BY = ("tp", "cp", "micro_batch", "tp_overlap", "recompute", "ep", "expert_tp", "panels", *INSIDE)


class BlockTable(Struct, frozen=True, eq=False):
    costs: Array  # [field of BlockCost, block, combination]
    parts_s: Array  # [part, block, combination]
    combination: Array  # of each plan
    priced: tuple[PricedBlock, ...] = ()  # each block's rows, if there is one combination: a search keeps only sums
    encoders: tuple[EncoderBlock, ...] = ()  # likewise. Their sums are part of the first block's
    bins_s: Array | None = None  # [combination, bin]: a micro-batch of each width, through the whole model
    frozen: tuple["BlockTable", ...] = ()  # of the workload's frozen models

    def take(self, plans: Rows) -> "BlockTable":
        frozen = tuple(table.take(plans) for table in self.frozen)
        return structs.replace(self, combination=self.combination[plans], frozen=frozen)

    def block_costs(self) -> BlockCost[Array]:
        """Each field is an array [block, plan]."""
        return cast(BlockCost[Array], _FieldsOnUse(self))


class _FieldsOnUse:
    """Memory needs a few fields and time a few others, so each is spread over the plans when it is first read."""

    def __init__(self, table: BlockTable) -> None:
        self._table = table

    def __getattr__(self, field: str) -> Array:
        spread: Array = self._table.costs[_FIELDS.index(field)].take(self._table.combination, axis=1)
        setattr(self, field, spread)
        return spread


def block_combinations(plans: Plans) -> tuple[Plans, Array]:
    """One plan for each distinct price of the blocks, and for every plan the position of its own."""
    # An axis of size 1 moves nothing, whatever its style.
    plans = structs.replace(plans, cp_style=np.where(plans.cp > 1, plans.cp_style, code("cp_style", "ring")))
    rows, combination = distinct_rows(*_pricing_columns(plans))
    return plans.take(rows), combination


def price_plan(work: Workload, plan: Plans) -> BlockTable:
    """The block costs of one plan. The workload caches them for other plans whose blocks are priced alike."""
    key = tuple(getattr(plan, name).item() for name in _LAID_OUT_BY + _PRICED_BY)
    if key not in work.priced:
        work.priced[key] = price_blocks(work, plan)
    return cast(BlockTable, work.priced[key])


def price_blocks(work: Workload, plans: Plans) -> BlockTable:
    distinct, combination = block_combinations(plans)
    table = _price_uneven(work, distinct, work.batching) if work.batching else _price(work, distinct, None)
    frozen = tuple(price_blocks(model.work, distinct) for model in work.frozen)
    return structs.replace(table, frozen=frozen).take(combination)


def price_shapes(work: Workload, plans: Plans, width: Array, attended_share: Array) -> BlockTable:
    """Each plan at a padding-free micro-batch of its own, of `width` tokens."""
    rows, combination = distinct_rows(*_pricing_columns(plans), np.rint(width).astype(np.int64))
    shapes = np.array((np.rint(width), attended_share, np.zeros(len(plans))))
    return _price(work, plans.take(rows), shapes[:, rows]).take(combination)


def _price_uneven(work: Workload, plans: Plans, batching: Batching) -> BlockTable:
    """Times are the means over the bins of micro-batches, and bytes are those of the worst micro-batch."""
    batches = [micro_batches(batching, size) for size in plans.micro_batch.tolist()]
    shapes, shares = np.stack([each.shapes for each in batches], axis=1), np.stack([each.shares for each in batches])
    table = _price(work, plans.take(np.repeat(np.arange(len(plans)), BINS + 1)), shapes.reshape(len(shapes), -1))
    costs, parts_s = (each.reshape(*each.shape[:2], len(plans), -1) for each in (table.costs, table.parts_s))
    binned, worst = costs[..., :BINS], costs[..., BINS]
    mask_bytes = _dense_mask_bytes(work, plans, Shape(*shapes[..., BINS]))
    worst[_FIELDS.index("saved_bytes")] += mask_bytes
    worst[_FIELDS.index("freed_bytes")] += np.where(plans.uses("recompute", "full"), mask_bytes, 0.0)
    passes_s = sum(binned[_FIELDS.index(field)] for field in ("forward_s", "backward_s", "recompute_s"))
    return structs.replace(
        _price(work, plans, np.array(batches[0].mean)[:, None]) if len(plans) == 1 else table,  # for its rows
        costs=np.where(_IS_TIME, (binned * shares).sum(axis=-1), worst),
        parts_s=(parts_s[..., :BINS] * shares).sum(axis=-1),
        combination=np.arange(len(plans)),
        bins_s=np.tensordot(np.bincount((0, *work.model.layers, len(work.model.blocks) - 1)), passes_s, 1),
    )


def _pricing_columns(plans: Plans) -> list[Array]:
    columns = [getattr(plans, name) for name in _LAID_OUT_BY + _PRICED_BY]
    # In another order, dp and pp decide how far apart the ranks of a block's collectives lie.
    return [*columns, plans.order, plans.dp, plans.pp] if np.count_nonzero(plans.order) else columns


def _dense_mask_bytes(work: Workload, plans: Plans, shape: Shape) -> Array:
    """Given a mask, SDPA saves it in 16 bits for each layer, and transformers repeats K and V for every query head."""
    width, per_token = work.model.width, []
    for block in work.model.blocks:
        attentions = ((*op.inputs[:3], made) for op, made in block.ops if op.kind == "attend")
        repeated = [width(query) + width(made) - width(key) - width(value) for query, key, value, made in attentions]
        per_token.append(sum(repeated) + len(repeated) * shape.width * shape.attended_share)
    tokens = plans.micro_batch * work.sequences_per_row * shape.width
    return np.asarray(np.array(per_token) * shape.masked_share * tokens * DTYPE_BYTES["half"])


def _price(work: Workload, distinct: Plans, shapes: Array | None) -> BlockTable:
    """`shapes[field of Shape, plan]` gives each plan's micro-batch. Without it, every sequence is seq_len tokens."""
    blocks = work.model.blocks
    examples, layouts = distinct_rows(*(getattr(distinct, name) for name in _LAID_OUT_BY))
    costs = np.empty((len(_FIELDS), len(blocks), len(distinct)))
    parts_s = np.empty((len(PARTS), len(blocks), len(distinct)))
    for layout_code in range(len(examples)):
        members = slice(*np.searchsorted(layouts, (layout_code, layout_code + 1)))
        group = distinct.take(members)
        layout = layout_of(work, group.row(0))
        mesh = _mesh_of(work, group)
        programs = [lower(block, layout) for block in blocks]
        sizes = sizes_of(work, group, layout, None if shapes is None else Shape(*map(numbers, shapes[:, members])))
        pricer = Pricer(work.machine, sizes, mesh, programs)
        chosen = {mode: group.uses("recompute", mode) for mode in CHOICES["recompute"] if mode != "none"}
        recompute = {mode: numbers(mask) for mode, mask in chosen.items() if mask.any()}
        priced = tuple(
            pricer.price(program, recompute if 0 < index < len(blocks) - 1 else {})
            for index, program in enumerate(programs)
        )
        for index, block in enumerate(priced):
            for table, values in ((costs, structs.astuple(block.cost)), (parts_s, block.parts_s())):
                table[:, index, members] = stacked(values).reshape(len(table), -1)
        encoders = tuple(price_encoders(work.model, work.machine, layout, sizes, mesh, recompute))
        for _, block, repeats in encoders:
            cost = structs.replace(block.cost, output_bytes=0.0)  # the first stage sends only the text's stream
            for table, values in ((costs, structs.astuple(cost)), (parts_s, block.parts_s())):
                table[:, 0, members] += repeats * stacked(values).reshape(len(table), -1)
    return BlockTable(costs, parts_s, np.arange(len(distinct)), *((priced, encoders) if len(distinct) == 1 else ()))


def _mesh_of(work: Workload, plans: Plans) -> BlockMesh:
    axes = ("tp", "cp", *EXPERT_AXES) if work.model.has_experts else ("tp", "cp")
    graphed = np.where(is_ruled_out(work, plans, "cuda_graphs"), 0, bool(work.train.cuda_graphs))
    return BlockMesh(
        groups={axis: group_along(work.machine.cluster, plans, cast(MeshAxis, axis)) for axis in axes},
        tp_overlap=numbers(plans.tp_overlap),
        panels=numbers(plans.panels),
        graphed=numbers(graphed),
        graphs_experts=work.train.cuda_graphs is True,
    )


def sizes_of(work: Workload, plans: Plans, layout: Layout, shape: Shape | None = None) -> Sizes:
    degrees = {axis: numbers(getattr(plans, axis)) for axis in ("tp", "cp", *EXPERT_AXES)}
    sequences = numbers(plans.micro_batch) * work.sequences_per_row
    dims: dict[str, Num] = {**work.model.sizes, "seq": work.seq_len, "batch": sequences}
    if shape:
        dims |= {"seq": shape.width, "attended_share": shape.attended_share, "masked_share": shape.masked_share}
    if "chunk" in dims:
        dims["chunks"] = ceil_div(dims["seq"], dims["chunk"])
    if work.model.has_experts:
        tokens = Sizes(dims, degrees).elements((("batch", ()), ("seq", layout.stream_axes["seq"])))
        routed, experts, top_k = tokens * degrees["ep"] * degrees["expert_tp"], dims["expert"], dims["top_k"]
        if work.capacity_factor:  # every expert is padded to its capacity
            dims["slot"] = work.capacity_factor * routed * top_k / experts
        else:
            _, copies = busiest_rank(routed, experts, top_k, degrees["ep"], imbalance=work.expert_imbalance)
            dims["slot"] = copies * degrees["ep"] / experts
            if work.machine.stack.kernels.static_expert_shapes:  # every token may choose this GPU's experts
                dims["buffer_ratio"] = routed * minimum(top_k, experts / degrees["ep"]) / copies
    return Sizes(dims, degrees)


def layout_of(work: Workload, plan: Mapping[str, Any]) -> Layout:
    kernels, trainer = work.machine.stack.kernels, work.trainer
    stops_early = trainer and not work.train.reentrant_checkpointing
    is_stored_in_fp8 = bool(work.recipe.weight) and work.train.frozen_dtype == "fp8"
    unfused = frozenset(name for name, types in kernels.eager_modules.items() if re.fullmatch(types, work.model_type))
    unfused = trainer.unfused if trainer else unfused
    return Layout(
        sequence_parallel=plan["sequence_parallel"],
        tp_style=plan["tp_style"],
        cp_style=plan["cp_style"],
        attention=work.attention,
        merges_projections=kernels.merges_projections,
        copies_for_attention=kernels.copies_for_attention,
        fuses_pointwise=kernels.fuses_pointwise or work.compiled,
        fuses_gates=bool(trainer and "swiglu" in trainer.fused),
        unfused_rms_norm=kernels.unfused_rms_norm and not work.compiled,
        eager_modules=() if work.model.is_traced else eager_modules(unfused, work.model_type),
        casts_weights=bool(trainer and trainer.types.autocast),
        keeps_gathered_inputs=kernels.keeps_gathered_inputs,
        keeps_gathered_keys=kernels.keeps_gathered_keys,
        keeps_expert_outputs=kernels.keeps_expert_outputs,
        one_hot_dispatch=kernels.static_expert_shapes and bool(work.capacity_factor),
        selective=work.selective,
        full="layer but its last matmul" if stops_early else kernels.full,
        checkpoint_keeps=tuple(work.train.checkpoint_keeps or ()),
        recipe=work.recipe if work.recipe.weight else None,
        frozen_format=work.frozen_format if (work.frozen_bytes or 2) < 2 and not is_stored_in_fp8 else None,
        dequantise_flops=kernels.nf4_flops if work.train.frozen_dtype == "nf4" else 2.0,
        frozen_as_recipe=is_stored_in_fp8,
        fp8_attention=work.train.attention_dtype == "fp8" and work.attention == "flash",
        fuses_casts=work.compiled and work.machine.runtime.library.fuses_casts,
        gathers_quantised=work.gathers_quantised,
    )

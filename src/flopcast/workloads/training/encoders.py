"""Vision and audio towers in training. They run on the first stage, and their costs join the embedding's."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Num
from flopcast.cost.block import PricedBlock, Pricer
from flopcast.cost.passes import BlockMesh, Machine
from flopcast.cost.sizes import Sizes
from flopcast.graph.adapters import Adapters, adapted, frozen
from flopcast.graph.autocast import Types, typed
from flopcast.graph.core import Graph
from flopcast.job.schema import Recompute, Train
from flopcast.lower.lowering import lower
from flopcast.lower.placement import Layout
from flopcast.lower.program import Checkpointing, Program
from flopcast.models.media import fed
from flopcast.models.model import Model


class EncoderBlock(NamedTuple):
    tower: str
    priced: PricedBlock
    repeats: int


def with_towers(
    model: Model, train: Train, adapters: Adapters | None, types: Types | None, notes: Notes
) -> tuple[Model, Train]:
    """The model with one sample's images and audio, and with the towers frozen that the job does not train."""
    (model, tokens), train = fed(model, train, "train", notes)
    if tokens > train.seq_len:
        problem = f"it includes the {tokens:,} tokens of a sample's images and audio, and is only {train.seq_len:,}"
        raise InputError(f"train.seq_len: {problem}; raise it, or give fewer or smaller images.")
    if not model.encoders:
        if train.frozen_towers:
            raise InputError("train.frozen_towers: the model has no vision or audio tower to freeze; leave it out.")
        return model, train
    names = [part.name for part in model.spec.encoders]
    if train.frozen_towers is None:
        idle = [name for name, encoder in zip(names, model.encoders, strict=True) if not encoder.sizes["tiles"]]
        usual = True if idle == names or train.lora_rank else idle or False
        why = "under LoRA" if train.lora_rank else ""
        if idle:
            why = "nothing passes through them"
        train = replace(train, frozen_towers=notes.default("train.frozen_towers", None, usual, why))
    chosen = [*names, "projector"] if train.frozen_towers is True else train.frozen_towers or []
    if strays := [name for name in chosen if name not in (*names, "projector", "text")]:
        raise InputError(f"train.frozen_towers: the model has no {strays[0]} tower; leave that out.")

    def prepared(block: Graph, is_frozen: bool) -> Graph:
        if is_frozen:
            block = frozen(block)
        elif adapters:
            block = adapted(block, adapters)
        return typed(block, types) if types else block

    encoders = []
    for name, encoder in zip(names, model.encoders, strict=True):
        *tower, projector = encoder.blocks
        projector = prepared(projector, "projector" in chosen or (name in chosen and not encoder.sizes["tiles"]))
        own = (*(prepared(block, name in chosen) for block in tower), projector)
        encoders.append(replace(encoder, blocks=own, sizes={**encoder.sizes, "lora": train.lora_rank or 0}))
    blocks = tuple(map(frozen, model.blocks)) if "text" in chosen else model.blocks
    model = replace(model, blocks=blocks, encoders=tuple(encoders))
    if not model.parameters(trained=True):
        raise InputError("train.frozen_towers: leaves nothing to train; take one of them out.")
    return model, train


def price_encoders(
    model: Model, machine: Machine, layout: Layout, text: Sizes, mesh: BlockMesh, recompute: Mapping[Recompute, Num]
) -> Iterator[EncoderBlock]:
    """tp and cp split a tower as they split the text, and its GEMMs stay in 16 bits."""
    layout = replace(layout, recipe=None, frozen_format=None)
    for part, encoder in zip(model.spec.encoders, model.encoders, strict=True):
        tiles = encoder.sizes["tiles"]
        sizes = Sizes({**encoder.sizes, "batch": text.dims["batch"] * tiles}, text.degrees)
        blocks = [
            (_program(block, layout, runs=bool(tiles), has_backward=encoder.has_backward(block)), repeats)
            for block, repeats in encoder.counted_blocks()
        ]
        pricer = Pricer(machine, sizes, mesh, (program for program, _ in blocks))
        yield from (EncoderBlock(part.name, pricer.price(program, recompute), repeats) for program, repeats in blocks)


@lru_cache(maxsize=256)
def _program(block: Graph, layout: Layout, *, runs: bool, has_backward: bool) -> Program:
    program = lower(block, layout)
    if runs and has_backward:
        return program
    nothing_saved = dict.fromkeys(program.checkpointing, Checkpointing((), ()))
    forward = program.forward if runs else ()
    return replace(program, forward=forward, backward=(), deferrable=(), checkpointing=nothing_saved)

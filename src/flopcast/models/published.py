"""The formats in which a checkpoint is published, for each group of weights in each layer, by its config or name."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from flopcast.base.errors import InputError, quoted
from flopcast.graph.core import Graph, Value
from flopcast.job.validate import checked_value
from flopcast.models.build import build
from flopcast.models.model import Model
from flopcast.models.modules import HEAD, ModuleNames, Patterns, check_cost
from flopcast.models.quantizers import FIELD, Scheme, scheme_of
from flopcast.models.spec import ModelSpec

# The keys that keep a Checkpoint in a preset, and in a resolved model.
PUBLISHED_IN, FORMATS, KV_CACHE = "_published_in", "_formats", "_kv_cache"
CHECKPOINT_KEYS = ("quantization_config", "compression_config", "expert_dtype", PUBLISHED_IN, FORMATS, KV_CACHE)
UNKNOWN = "unknown"
ALL_LAYERS = "layers"
_FAMILIES = {"gguf": UNKNOWN, "nvfp4": "nvfp4", "mxfp4": "mxfp4", "fp4": "nvfp4", "mxfp8": "mxfp8", "fp8": "fp8"}
_FAMILIES |= {"int8|8bit|w8a(8|16)": "int8", **{f"int{bits}": f"int{bits}" for bits in (2, 3, 5, 6, 7)}}
_FAMILIES |= {"awq|gptq|int4|4bit|nf4|w4a16": "int4", "bf16": "bf16"}
_PLACE = re.compile(r"[a-z_]+(\.[a-z_]+)?( \d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*)?")


class Checkpoint(Struct, frozen=True):
    """`formats` is keyed by a group, a part or `layers`, and then any range of layers: `attention.o 0-2,5`."""

    weights: str | None = None  # the value of `serve.weights` for most of its weights, or UNKNOWN; None is 16 bits
    formats: dict[str, str] = {}  # what it leaves out has 16 bits; if it is empty, only `weights` is known
    kv_cache: str | None = None
    problem: str = f"{FIELD}: the checkpoint's format is not known."  # why `weights` is UNKNOWN
    strangers: tuple[str, ...] = ()  # patterns in its config that could not be followed

    @property
    def keys(self) -> dict[str, Any]:
        stated = {PUBLISHED_IN: self.weights, FORMATS: self.formats, KV_CACHE: self.kv_cache}
        return {key: value for key, value in stated.items() if value}


def format_in_name(name: str) -> str | None:
    found = (form for words, form in _FAMILIES.items() if re.search(rf"(?<![a-z])({words})(?![a-z\d])", name.lower()))
    return next(found, None)


def read_checkpoint(config: Mapping[str, Any], model_type: str, spec: ModelSpec) -> Checkpoint:
    """A format that cannot be read is no error yet, since only serving it as published needs it."""
    if table := config.get("quantization_config") or config.get("compression_config"):
        try:
            return _resolved(scheme_of(table, config.get("expert_dtype")), model_type, build(spec))
        except InputError as error:
            return Checkpoint(UNKNOWN, problem=str(error))
    weights, kv_cache = (checked_value(config.get(key), str | None, f"model.{key}") for key in (PUBLISHED_IN, KV_CACHE))
    formats = checked_value(config.get(FORMATS) or {}, dict[str, str], f"model.{FORMATS}")
    for place in formats:
        if not _PLACE.fullmatch(place):
            raise InputError(f"model.{FORMATS}: {quoted(place)} names no weights; write one like `attention.o 0-2,5`.")
    if formats:
        weights = commonest_format(formats, build(spec))
    return Checkpoint(format_in_name(weights[:100]) or UNKNOWN if weights else None, formats, kv_cache)


def linear_weights(block: Graph) -> list[Value]:
    """Those that a checkpoint may quantise. A head that is the embedding's table keeps that table's format."""
    matrices = ((op, op.inputs[1]) for op, _ in block.ops if op.kind == "einsum")
    return [each for op, each in matrices if (not each.tied if each.group == HEAD else not op.precise)]


def formats_by_block(formats: Mapping[str, str], model: Model) -> list[dict[str, str]]:
    """For each layer in turn and then the head, the format of each group that has one."""
    blocks = [*model.layers, len(model.blocks) - 1]
    stated: list[dict[str, str]] = [{} for _ in blocks]
    for place, form in formats.items():
        name, _, ranges = place.partition(" ")
        for ends in (each.split("-") for each in (ranges or f"0-{len(blocks)}").split(",")):
            for own in stated[int(ends[0]) : int(ends[-1]) + 1]:
                own[name] = form
    stated[-1].pop(ALL_LAYERS, None)
    groups = {block: [each.group for each in linear_weights(model.blocks[block])] for block in set(blocks)}
    return [
        {
            group: found
            for group in groups[block]
            if (found := own.get(group) or own.get(group.partition(".")[0]) or own.get(ALL_LAYERS))
        }
        for block, own in zip(blocks, stated, strict=True)
    ]


def commonest_format(formats: Mapping[str, str], model: Model) -> str | None:
    """The one that holds the most parameters."""
    parameters: Counter[str] = Counter()
    for block, own in zip((*model.layers, -1), formats_by_block(formats, model), strict=True):
        for weight in (each for each in linear_weights(model.blocks[block]) if each.group in own):
            parameters[own[weight.group]] += model.width(weight)
    return max(parameters, key=parameters.__getitem__, default=None)


def _resolved(scheme: Scheme, model_type: str, model: Model) -> Checkpoint:
    check_cost(all_patterns := [pattern for rule in scheme.rules for pattern in rule.patterns])
    names = ModuleNames(model_type, all_patterns)
    rules = [(Patterns(rule.patterns), rule.format) for rule in scheme.rules if rule.patterns]
    found: dict[str, dict[int, str | None]] = defaultdict(dict)
    for layer, block in enumerate((*model.layers, -1)):
        for group in dict.fromkeys(each.group for each in linear_weights(model.blocks[block])):
            matches = (form for patterns, form in rules if any(map(patterns.match, names.of(group, layer))))
            found[group][layer] = next(matches, None if group == HEAD else scheme.default)
    checkpoint = Checkpoint(None, _written(found), scheme.kv_cache, strangers=tuple(names.strangers()))
    if commonest := commonest_format(checkpoint.formats, model):
        return structs.replace(checkpoint, weights=format_in_name(commonest))
    if scheme.default or any(form for _, form in rules):
        raise InputError(f"{FIELD}: its patterns leave no module quantised whose name is known.")
    return checkpoint


def _written(found: dict[str, dict[int, str | None]]) -> dict[str, str]:
    """As briefly as may be: all layers, a part or a group has one entry for each format, if its weights agree."""
    head = found.pop(HEAD, {})
    if len(forms := {form for layers in found.values() for form in layers.values()}) == 1:
        found = {ALL_LAYERS: {0: forms.pop()}}
    places: dict[str, dict[int, str | None]] = defaultdict(dict)
    for group, layers in found.items():
        part = group.partition(".")[0]
        siblings = (others for name, others in found.items() if name.partition(".")[0] == part)
        agree = len({each for others in siblings for each in others.items()}) == len(_layers_of(part, found))
        places[part if agree else group] |= layers
    written = {}
    for place, layers in (places | {"head": head}).items():
        for form in filter(None, dict.fromkeys(layers.values())):
            own = sorted(layer for layer, each in layers.items() if each == form)
            written[place if len(own) == len(layers) else f"{place} {_ranges(own)}"] = form
    return written


def _layers_of(part: str, found: Mapping[str, Mapping[int, str | None]]) -> set[int]:
    return {layer for group, layers in found.items() if group.partition(".")[0] == part for layer in layers}


def _ranges(layers: list[int]) -> str:
    starts = [each for each in layers if each - 1 not in layers]
    ends = [each for each in layers if each + 1 not in layers]
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))

"""The recipe of each linear layer: as the checkpoint is published, unless the job names another format."""

from collections.abc import Callable
from typing import NamedTuple, cast, get_args

from msgspec import structs

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.job.schema import CacheType, Quantized, Serve
from flopcast.lower.placement import Recipes
from flopcast.models.model import Model
from flopcast.models.published import ALL_LAYERS, UNKNOWN, Checkpoint, commonest_format, formats_by_block
from flopcast.models.sources import LoadedModel
from flopcast.precision.recipe import Recipe
from flopcast.precision.stored import stored_recipe

_MLPS = ("mlp", "shared_experts", "experts")
_PARTS = {"layers": (ALL_LAYERS,), "mlps-and-o-proj": (*_MLPS, "attention.o"), "mlps": _MLPS, "experts": ("experts",)}
# For fp8 that no checkpoint describes: the families whose makers publish it in blocks.
_BLOCK_SCALED = ("deepseek", "kimi", "minimax", "qwen3")
Runnable = Callable[[Recipe, Notes], Recipe]  # to the recipe that the chip runs in its place


class Formats(NamedTuple):
    model: Model  # in which layers that differ in their formats are different blocks
    by_block: tuple[Recipes, ...]
    recipe: Recipe  # of most weights
    serve: Serve  # with the formats that it left out


def resolve_formats(
    loaded: LoadedModel, model: Model, serve: Serve, half_unit: str, runnable: Runnable, notes: Notes
) -> Formats:
    checkpoint = loaded.checkpoint
    if serve.quantized == "experts" and not model.has_experts:
        raise InputError(f"serve.quantized: {loaded.name} has no experts; leave it out.")
    if serve.weights is None and checkpoint.weights == UNKNOWN:
        raise InputError(f"{checkpoint.problem} Name the nearest format in serve.weights (--weights).")
    why = "as the checkpoint is published" if checkpoint.weights else ""
    weights = notes.default("serve.weights", serve.weights, checkpoint.weights or half_unit, why).lower()
    serve = structs.replace(serve, weights=weights)
    is_published = {"awq": "int4", "gptq": "int4"}.get(weights, weights) == (checkpoint.weights or half_unit)
    if is_published and checkpoint.kv_cache and serve.kv_cache is None:
        serve = structs.replace(serve, kv_cache=_published_cache(checkpoint.kv_cache, notes))
    published = commonest_format(checkpoint.formats, model) if is_published and checkpoint.formats else None
    in_blocks = weights == "fp8" and loaded.model_type.startswith(_BLOCK_SCALED)
    main = published or ("fp8-blockwise" if in_blocks else weights)
    recipe = stored_recipe(main, "serve.weights")
    if published and serve.quantized is None:
        formats = checkpoint.formats
        _disclose(checkpoint, notes)
    else:
        if recipe.name != weights:
            notes.assume("checkpoint", published or recipe.name, f"for {weights}")
        if model.has_experts and recipe.weight:
            quantized = notes.default("serve.quantized", serve.quantized, _usual(recipe, model))
            serve = structs.replace(serve, quantized=quantized)
        formats = dict.fromkeys(_PARTS[serve.quantized or "layers"], main)
    names = dict.fromkeys((main, *formats.values()))
    fallbacks = Notes()
    recipes = {name: runnable(stored_recipe(name, "model._formats"), fallbacks) for name in names}
    for fallback in fallbacks.warnings:
        if is_published:  # the user chose no format, and the engine falls back by itself
            notes.assume("GEMMs", fallback.removesuffix("."))
        else:
            notes.warn(fallback)
    return Formats(*_split(model, formats, recipes), recipes[main], serve)


def _usual(recipe: Recipe, model: Model) -> Quantized:
    """What most checkpoints of an MoE quantise to this format."""
    if recipe.name.startswith("nvfp4"):  # the first is as in nvidia/DeepSeek-R1-0528-FP4-v2
        return "mlps-and-o-proj" if "latent attention" in model.traits else "mlps"
    return "experts" if recipe.weight and recipe.weight.bits <= 4 else "layers"


def _published_cache(form: str, notes: Notes) -> CacheType:
    if form not in get_args(CacheType):
        problem = f"the checkpoint asks for a cache in {quoted(form)}, which is not modelled"
        raise InputError(f"serve.kv_cache: {problem}; name another format (--kv-cache).")
    return notes.default("serve.kv_cache", None, cast(CacheType, form), "as the checkpoint asks")


def _disclose(checkpoint: Checkpoint, notes: Notes) -> None:
    formats = ", ".join(f"{place} in {form}" for place, form in checkpoint.formats.items())
    notes.assume("checkpoint", f"{formats}, the rest in 16 bits")
    if strangers := checkpoint.strangers:
        others = f" and {len(strangers) - 1:,} more" if len(strangers) > 1 else ""
        patterns = f"{quoted(strangers[0])}{others}"
        notes.warn(f"The checkpoint's config names modules that are not known ({patterns}); their format may differ.")
    if any(form.startswith("nf4") for form in checkpoint.formats.values()):
        notes.warn("bitsandbytes' weights are timed with the kernels of AWQ and GPTQ; expect its own to be slower.")


def _split(model: Model, formats: dict[str, str], recipes: dict[str, Recipe]) -> tuple[Model, tuple[Recipes, ...]]:
    *layers, head = (
        tuple((group, recipes[name]) for group, name in own.items() if recipes[name].weight)
        for own in formats_by_block(formats, model)
    )
    kinds = list(zip(model.layers, layers, strict=True))
    distinct = {kind: index for index, kind in enumerate(dict.fromkeys(kinds), 1)}
    blocks = (model.blocks[0], *(model.blocks[block] for block, _ in distinct), model.blocks[-1])
    split = structs.replace(model, blocks=blocks, layers=tuple(distinct[kind] for kind in kinds))
    return split, ((), *(own for _, own in distinct), head)

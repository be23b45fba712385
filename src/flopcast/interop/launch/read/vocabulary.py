"""The size of a vocabulary that a file leaves to its tokenizer."""

from collections.abc import Iterator

from flopcast.base.notes import Notes
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import Options, Words
from flopcast.models.names import preset_config, preset_of, presets
from flopcast.models.nearest import has_sizes_of
from flopcast.models.sources import load_model
from flopcast.models.spec import Tower

_FIELD = "model.vocab_size"
_NAMING_KEYS = ("--tokenizer-model", "model.tokenizer.type", "model.tokenizer.model")


def put_vocabulary(options: Options, draft: Draft, network: Tower) -> None:
    """From a tokenizer named after a preset, or else from the presets of the same shapes, if they agree."""
    if draft.is_given(_FIELD):
        return
    named = next(_named_presets(options), None)
    alike = [named] if named else [preset for preset in presets() if _is_shaped_as(preset, network)]
    by_size = {_tower(preset).embedding.vocab: preset for preset in reversed(alike)}
    if len(by_size) == 1:
        [(size, preset)] = by_size.items()
        why = f"as in {preset}, whose {'tokenizer' if named else 'shapes'} the file has"
        draft.put("model", vocab_size=draft.notes.default(_FIELD, None, size, why))
    else:
        sizes = " and ".join(f"{preset} has {size}" for size, preset in sorted(by_size.items()))
        draft.need(_FIELD, None, f"with these shapes, {sizes}" if sizes else "only the tokenizer knows it")


def _tower(preset: str) -> Tower:
    return load_model(preset, Notes()).spec.main


def _named_presets(options: Options) -> Iterator[str]:
    """A tokenizer is a hub id, a checkpoint's folder, or a file in that folder."""
    for value in map(options.peek, _NAMING_KEYS):
        path = " ".join(value) if isinstance(value, Words) else str(value or "")
        yield from filter(None, map(preset_of, (path, path.rpartition("/")[0])))


def _is_shaped_as(preset: str, network: Tower) -> bool:
    """The width is looked for first, since reading every preset would be slow."""
    return network.width in preset_config(preset).values() and has_sizes_of(network, _tower(preset))

"""From a job's `model`, which is a name or keys given inline, to the model and its checkpoint's formats."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from flopcast.base.bundled import Table, derived
from flopcast.base.errors import InputError, unknown
from flopcast.base.notes import Notes
from flopcast.job.validate import checked_value, with_plain_keys
from flopcast.models.build import build
from flopcast.models.configs import config_of, preset_named
from flopcast.models.model import Model
from flopcast.models.model_types import read_config
from flopcast.models.names import preset_config
from flopcast.models.names import presets as presets
from flopcast.models.published import CHECKPOINT_KEYS, Checkpoint, read_checkpoint
from flopcast.models.spec import ModelSpec

if TYPE_CHECKING:
    from flopcast.models.traced import Traced

_NAME = "_name_or_path"


class LoadedModel(Struct, frozen=True):
    name: str
    model_type: str
    spec: ModelSpec
    resolved: str | dict[str, Any]  # a `model` field that gives the same model without files or a network
    checkpoint: Checkpoint = Checkpoint()
    traced: "Traced | None" = None

    def build(self, *, dropout: bool = False, training: bool = False) -> Model:
        if self.traced and not training:
            raise InputError("model: a traced model can only be trained; its trace's predict() prices one pass.")
        return self.traced.model if self.traced else build(self.spec, dropout=dropout, training=training)


def load_model(source: str | dict[str, Any], notes: Notes) -> LoadedModel:
    if isinstance(source, str) and (preset := preset_named(source, notes)):
        loaded, warnings = _preset(preset)
        notes.warnings += warnings
        return loaded
    if isinstance(source, dict) and source.get("model_type") == "traced":
        from flopcast.models.traced import read_traced

        traced = read_traced(source)
        return LoadedModel(traced.network.name, "traced", traced.model.spec, source, traced=traced)
    changes = {"base": source} if isinstance(source, str) else with_plain_keys(source, "model", levels=0)
    if (base := checked_value(changes.pop("base", None), str | None, "model.base")) is None:
        name = checked_value(changes[_NAME], str, f"model.{_NAME}") if isinstance(changes.get(_NAME), str) else ""
        return _loaded(name, changes, {}, notes)
    config = with_plain_keys(config_of(base, notes), "model", levels=0)
    return _loaded(f"{base} (changed)" if changes else base, config, changes, notes, base)


@derived
def _preset(name: str) -> tuple[LoadedModel, list[str]]:
    """A preset is complete as it stands: its type's defaults are no assumption."""
    notes = Notes()
    loaded = _loaded(name, preset_config(name), {}, notes)
    return replace(loaded, resolved=name), [each for each in notes.warnings if not each.startswith("model.")]


def _loaded(name: str, config: Table, changes: Table, notes: Notes, origin: str | None = None) -> LoadedModel:
    model_type, spec, keys = read_config(config, changes, notes, origin)
    if unread := changes.keys() - keys.seen - {"model_type", _NAME, *CHECKPOINT_KEYS}:
        raise unknown("model", f"key for a {model_type} model:", min(unread, key=str), sorted(keys.seen))
    outer = {key: value for key, value in (config | changes).items() if key in CHECKPOINT_KEYS}
    checkpoint = read_checkpoint({**keys.config, **outer}, model_type, spec)
    name = name or f"{model_type} model"
    return LoadedModel(
        name, model_type, spec, {_NAME: name, "model_type": model_type, **keys.used, **checkpoint.keys}, checkpoint
    )

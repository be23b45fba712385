"""What a checkpoint's name or folder says: its network, and the format of its weights."""

from typing import Any

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.shell.values import is_known, shown
from flopcast.io.files import existing_path
from flopcast.models.configs import config_of
from flopcast.models.names import config_by_name, preset_of, published_format
from flopcast.models.published import FORMATS, PUBLISHED_IN, Checkpoint, format_in_name
from flopcast.models.sources import load_model


def put_checkpoint(draft: Draft, written: Any, revision: str | None = None) -> str | None:
    """Put its model, unless the user gives one. Returns the format of its weights, if that can be told."""
    name = str(written[0] if isinstance(written, list) and written else written or "")
    draft.unsaid.append("model")
    if draft.is_given("model"):
        if is_known(name) and name and existing_path(f"{name}/config.json") and (stored := weights_of(name)):
            return stored
        if is_known(name) and (preset := preset_of(name)):
            return published_format(name, preset) or "half"
        return format_in_name(name)
    if not is_known(name) and is_known(folder := name.rstrip("/").rpartition("/")[2]) and preset_of(folder):
        name = folder  # as in $HOME/models/Qwen3-8B
    if not name or not is_known(name):
        draft.need("model", None, f"the file has {shown(name)[:60]}" if name else "")
        return None
    if not existing_path(name) and (preset := preset_of(name)):
        draft.notes.assume("model", f"the shapes of {preset}", f"by the name {name}")
        config = config_by_name(name, preset)
        if FORMATS not in config:  # serve.weights then says all that is known
            config.pop(PUBLISHED_IN, None)
        draft.job["model"] = {"_name_or_path": name, **config}
        return published_format(name, preset) or "half"
    if revision and not existing_path(name):
        name = f"{name}@{revision}"
    try:
        config = config_of(name, Notes())
    except InputError as error:
        draft.need("model", None, str(error).removeprefix("model: ").rstrip(".") + ". To name another model or path")
        return format_in_name(name)
    loaded = load_model(config, draft.notes)
    draft.job["model"] = {**loaded.resolved, "_name_or_path": name}  # type: ignore[dict-item]
    return loaded.checkpoint.weights or format_in_name(name) or "half"


def weights_of(model: Any) -> str | None:
    """The format that a model given by the user is published in."""
    if isinstance(model, str) and not existing_path(model) and (preset := preset_of(model)):
        return published_format(model, preset)
    return checkpoint_of(model).weights


def checkpoint_of(model: Any) -> Checkpoint:
    return load_model(model, Notes()).checkpoint if isinstance(model, str | dict) else Checkpoint()

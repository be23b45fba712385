"""What a checkpoint's name or folder says: its network, and the format of its weights."""

import re
from collections.abc import Mapping
from typing import Any

from flopcast.bundled import entry
from flopcast.errors import InputError, quoted
from flopcast.job.files import existing_path
from flopcast.launch.draft import Draft
from flopcast.launch.shell.values import is_known, shown
from flopcast.models.published import PUBLISHED_IN, format_in_config, format_in_name
from flopcast.models.sources import config_of, load_model, presets
from flopcast.notes import Notes

# Parts of a name that mark a fine-tune, a release or a number format, and leave the shapes alone.
_SAME_SHAPES = re.compile(
    r"-(instruct|chat|it|base|hf|thinking|v0\.1|\d{4}|terminus|dynamic|block|kv|bf16|fp8|(nv|mx)?fp4|awq|gptq|int[48]"
    r"|(quantized\.)?w[48]a\d+)$"
)
_RETRAINED = {"deepseek-v3.1": "deepseek-v3"}


def put_checkpoint(draft: Draft, written: Any) -> str | None:
    """Put its model, unless the user gives one. Returns the format of its weights, if that can be told."""
    name = str(written[0] if isinstance(written, list) and written else written or "")
    draft.unsaid.append("model")
    if draft.is_given("model"):
        if is_known(name) and (preset := preset_of(name)):
            return published_format(name, preset) or "half"
        return format_in_name(name)
    if not name or not is_known(name):
        draft.need("model", None, f"the file has {shown(name)[:60]}" if name else "")
        return None
    if not existing_path(name) and (preset := preset_of(name)):
        draft.notes.assume("model", f"the shapes of {preset}", f"by the name {name}")
        config = {key: value for key, value in entry(presets(), preset).items() if key not in ("hub_id", PUBLISHED_IN)}
        draft.job["model"] = {"_name_or_path": name, **config}
        return published_format(name, preset) or "half"
    try:
        config = config_of(name, Notes())
    except InputError:
        draft.need("model", None, f"the config.json of {quoted(name)} is out of reach")
        return format_in_name(name)
    resolved = load_model({key: value for key, value in config.items() if key != "quantization_config"}, draft.notes)
    draft.job["model"] = {**resolved.resolved, "_name_or_path": name}  # type: ignore[dict-item]
    return format_in_config(config) or format_in_name(name) or "half"


def weights_of(model: Any) -> str | None:
    """The format that a model given by the user is published in."""
    if not isinstance(model, str):
        return format_in_config(model) if isinstance(model, Mapping) else None
    preset = None if existing_path(model) else preset_of(model)
    return published_format(model, preset) if preset else format_in_config(config_of(model, Notes()))


def preset_of(name: str) -> str | None:
    """Of a hub id, of a folder that is named after one, or of a folder in the hub's cache."""
    cached = re.search(r"models--[\w.]+(?:-[\w.]+)*--([^/]+)", name[:500])
    stem = (cached[1] if cached else name.rstrip("/").rpartition("/")[2]).lower()[:200]
    known = {_bare(each): preset for preset, table in presets().items() for each in (table.get("hub_id", ""), preset)}
    return _RETRAINED.get(_stem(stem)) or (known.get(_bare(stem)) if stem else None)


def _stem(name: str) -> str:
    name = name.rpartition("/")[2].lower().replace("_", "-").removeprefix("meta-")
    while (shorter := _SAME_SHAPES.sub("", name)) != name:
        name = shorter
    return name


def _bare(name: str) -> str:
    return _stem(name).replace("-", "")


def published_format(name: str, preset: str | None) -> str | None:
    """By a checkpoint's name, or else as the makers of its preset publish it."""
    native = format_in_config(entry(presets(), preset)) if preset else None
    return format_in_name(name.rstrip("/").rpartition("/")[2]) or native

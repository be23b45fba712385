"""What a checkpoint's name or folder says: its network, and the format of its weights."""

import re
from collections.abc import Mapping
from typing import Any

from flopcast.bundled import entry
from flopcast.errors import InputError, quoted
from flopcast.job.files import existing_path
from flopcast.launch.draft import Draft
from flopcast.launch.shell.values import is_known, shown
from flopcast.models.sources import config_of, load_model, presets
from flopcast.notes import Notes

# Parts of a name that mark a fine-tune, a release or a number format, and leave the shapes alone.
_SAME_SHAPES = re.compile(
    r"-(instruct|chat|it|base|hf|thinking|v0\.1|\d{4}|terminus|dynamic|block|kv|bf16|fp8|(nv|mx)?fp4|awq|gptq|int[48]"
    r"|(quantized\.)?w[48]a\d+)$"
)
_RETRAINED = {"deepseek-r1": "deepseek-v3", "deepseek-v3.1": "deepseek-v3"}
_FORMATS = {"nvfp4": "nvfp4", "mxfp4": "mxfp4", "fp4": "nvfp4", "fp8": "fp8", "int8|8bit|w8a(8|16)": "int8"}
_FORMATS |= {"awq|gptq|int4|4bit|nf4|w4a16": "int4", "gguf": "unknown", "bf16": "bf16"}
NATIVE_FORMATS = {"deepseek-v3": "fp8", "gpt-oss-120b": "mxfp4", "gpt-oss-20b": "mxfp4"}  # as their makers publish them


def put_checkpoint(draft: Draft, written: Any) -> str | None:
    """Put its model, unless the user gives one. Returns the format of its weights, if that can be told."""
    name = str(written[0] if isinstance(written, list) and written else written or "")
    draft.unsaid.append("model")
    if draft.is_given("model"):
        if is_known(name) and (preset := preset_of(name)):
            return _format_of(name, preset)
        return format_in_name(name)
    if not name or not is_known(name):
        draft.need("model", None, f"the file has {shown(name)[:60]}" if name else "")
        return None
    if not existing_path(name) and (preset := preset_of(name)):
        draft.notes.assume("model", f"the shapes of {preset}", f"by the name {name}")
        config = {key: value for key, value in entry(presets(), preset).items() if key != "hub_id"}
        draft.job["model"] = {"_name_or_path": name, **config}
        return _format_of(name, preset)
    try:
        config = config_of(name, Notes())
    except InputError:
        draft.need("model", None, f"the config.json of {quoted(name)} is out of reach")
        return format_in_name(name)
    resolved = load_model({key: value for key, value in config.items() if key != "quantization_config"}, draft.notes)
    draft.job["model"] = {**resolved.resolved, "_name_or_path": name}  # type: ignore[dict-item]
    return _format_in_config(config) or format_in_name(name) or "half"


def weights_of(model: Any) -> str | None:
    """The format that a model given by the user is published in."""
    if not isinstance(model, str):
        return _format_in_config(model) if isinstance(model, Mapping) else None
    preset = None if existing_path(model) else preset_of(model)
    return _format_of(model, preset) if preset else _format_in_config(config_of(model, Notes()))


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


def format_in_name(name: str) -> str | None:
    found = (form for words, form in _FORMATS.items() if re.search(rf"(?<![a-z])({words})(?![a-z\d])", name.lower()))
    return next(found, None)


def _format_of(name: str, preset: str) -> str:
    return format_in_name(name.rstrip("/").rpartition("/")[2]) or NATIVE_FORMATS.get(preset, "half")


def _format_in_config(config: Mapping[str, Any]) -> str | None:
    if not isinstance(table := config.get("quantization_config"), Mapping):
        return None
    groups = table.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, Mapping) else None
    weights = group.get("weights") if isinstance(group, Mapping) else None
    if isinstance(weights, Mapping):
        kinds = {"float8": "fp8", "float4": "nvfp4", "int8": "int8", "int4": "int4"}
        return kinds.get(f"{weights.get('type')}{weights.get('num_bits')}", "unknown")
    if table.get("bits") == 8:
        return "int8"
    return format_in_name(f"{table.get('quant_algo')} {table.get('quant_method')}") or "unknown"

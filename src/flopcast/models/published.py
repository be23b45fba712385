"""The format in which a checkpoint's weights are published, by its name or its config."""

import re
from collections.abc import Mapping
from typing import Any

PUBLISHED_IN = "_published_in"  # the key that keeps it in a preset, and in a resolved model
UNKNOWN = "unknown"
_FORMATS = {"nvfp4": "nvfp4", "mxfp4": "mxfp4", "fp4": "nvfp4", "fp8": "fp8", "int8|8bit|w8a(8|16)": "int8"}
_FORMATS |= {"awq|gptq|int4|4bit|nf4|w4a16": "int4", "gguf": UNKNOWN, "bf16": "bf16"}


def format_in_name(name: str) -> str | None:
    found = (form for words, form in _FORMATS.items() if re.search(rf"(?<![a-z])({words})(?![a-z\d])", name.lower()))
    return next(found, None)


def format_in_config(config: Mapping[str, Any]) -> str | None:
    """A value of `serve.weights`, UNKNOWN, or None where the weights are not quantised."""
    if not isinstance(table := config.get("quantization_config"), Mapping):
        return format_in_name(str(config[PUBLISHED_IN])[:100]) or UNKNOWN if config.get(PUBLISHED_IN) else None
    groups = table.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, Mapping) else None
    weights = group.get("weights") if isinstance(group, Mapping) else None
    if isinstance(weights, Mapping):
        kinds = {"float8": "fp8", "float4": "nvfp4", "int8": "int8", "int4": "int4"}
        return kinds.get(f"{weights.get('type')}{weights.get('num_bits')}", UNKNOWN)
    if table.get("bits") == 8 or table.get("load_in_8bit"):
        return "int8"
    if table.get("load_in_4bit"):
        return "int4"
    return format_in_name(f"{table.get('quant_algo')} {table.get('quant_method')}") or UNKNOWN

"""The fields of a job and the keys of a result, in words for a reader who has seen neither."""

_NAMES = {
    "num_hidden_layers": "layers",
    "intermediate_size": "MLP size",
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "KV heads",
    "seq_len": "sequence length",
    "input_len": "prompt tokens",
    "output_len": "output tokens",
    "rate": "requests a second",
    "max_ttft_s": "limit on TTFT (s)",
    "max_tpot_s": "limit on TPOT (s)",
    "scale_out_gbps_per_gpu": "network (Gb/s a GPU)",
    "scale_up_gb_s_per_direction": "link bandwidth (GB/s)",
    "memory_gb_s": "memory bandwidth (GB/s)",
    "usable_gib": "usable memory (GiB)",
    "usd_per_gpu_hour": "price ($ a GPU-hour)",
    "usd_per_million_tokens": "$ a million tokens",
    "tokens_per_s": "tokens a second",
    "tokens_per_s_per_gpu": "tokens a second a GPU",
    "energy_j_per_token": "energy (J a token)",
    "days": "days for the run",
    "peak_reserved_gib": "peak reserved memory (GiB)",
    "step_breakdown_s": "parts of a step (s)",
    "memory_breakdown_gib": "parts of the memory (GiB)",
    "oom": "verdicts on fit",
    "embed": "width",
    "ffn": "MLP width",
    "expert": "experts",
    "expert_ffn": "width of an expert",
    "top_k": "experts a token",
    "vocab": "vocabulary",
    "head_dim": "head size",
}
_UNITS = {"s": "s", "us": "us", "gb": "GB", "gib": "GiB", "mb": "MB", "w": "W", "kwh": "kWh", "kg": "kg", "usd": "$"}
_CAPITALIZED = ("GPU", "GPUs", "MFU", "TTFT", "TPOT", "KV", "FLOPs", "NVLink", "LoRA", "DP", "TP", "PP", "CP", "EP")
_CAPITALIZED += ("HBM", "L1", "L2")
_ACRONYMS = {word.lower(): word for word in _CAPITALIZED}


def name_of(field: str) -> str:
    """`system.gpu.power_w` is "power (W)". A field inside a chip's part keeps that part's name."""
    sections = field.split(".")
    key = "_".join(sections[2:] or sections[-1:])
    if key in _NAMES:
        return _NAMES[key]
    words = [_ACRONYMS.get(word, word) for word in key.split("_")]
    if len(words) > 1 and words[-1] in _UNITS and words[-2] not in ("per", "gb"):
        words[-1] = f"({_UNITS[words[-1]]})"
    return " ".join(words)


def unitless_name_of(field: str) -> str:
    return name_of(field).partition(" (")[0]


def names_of(fields: list[str]) -> dict[str, str]:
    """Fields that would read alike stay as they are."""
    names = [name_of(field) for field in fields]
    return {field: name if names.count(name) == 1 else field for field, name in zip(fields, names, strict=True)}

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
    "tokens": "tokens in all",
    "global_batch": "sequences a step",
    "batch_tokens": "tokens a step",
    "prompt_len": "prompt tokens",
    "response_len": "response tokens",
    "concurrency": "requests in flight",
    "group_size": "rollouts of each prompt",
    "limits_on": "statistic that the limits hold for",
    "scale_out": "network",
    "headroom_gib": "memory to keep free (GiB)",
    "gpu_mtbf_hours": "hours between a GPU's failures",
    "carbon_g_per_kwh": "carbon (g of CO2 a kWh)",
    "micro_batch": "micro-batch",
    "research": "research mode",
    "log_probs": "log-probabilities",
    "peak_reserved_gib": "peak reserved memory (GiB)",
    "step_breakdown_s": "parts of a step (s)",
    "memory_breakdown_gib": "parts of the memory (GiB)",
    "oom": "verdicts on fit",
    "top_k": "experts a token",
    "vocab": "vocabulary",
    "m": "M",
    "k": "K",
    "n": "N",
    "head_dim": "head size",
    "scale_up": "scale-up links",
}
_UNITS = {"s": "s", "us": "us", "gb": "GB", "gib": "GiB", "mb": "MB", "w": "W", "kwh": "kWh", "kg": "kg", "usd": "$"}
_CAPITALIZED = (
    "GPU GPUs MFU TTFT TPOT KV FLOPs NVLink NICs CUDA LoRA MoE ZeRO PUE SM KiB GEMM HBM LSTM L1 L2 DP TP PP CP EP"
)
_WORDS = {word.lower(): word for word in _CAPITALIZED.split()} | {"len": "length", "dtype": "format"}


def name_of(field: str) -> str:
    """`system.gpu.power_w` is "power (W)". A field inside a chip's part keeps that part's name."""
    sections = field.split(".")
    if sections[0] == "env":  # a script's variable
        return f"${sections[-1]}"
    key = "_".join(sections[2:] or sections[-1:])
    if key in _NAMES:
        return _NAMES[key]
    words = [_WORDS.get(word, word) for word in key.split("_")]
    if words[-2:] == ["gb", "s"]:
        words[-2:] = ["(GB/s)"]
    elif len(words) > 1 and words[-1] in _UNITS and words[-2] != "per":
        words[-1] = f"({_UNITS[words[-1]]})"
    return " ".join(words)


def unitless_name_of(field: str) -> str:
    return name_of(field).partition(" (")[0]


def op_name(name: str) -> str:
    """A GEMM is named for its dimensions: `embed -> heads head_dim` is "embed → heads"."""
    return name.replace("->", "→").replace(" head_dim", "").replace("_", " ")


def with_named_keys(assumed: list[str]) -> list[str]:
    """For defaults whose keys are no fields of a job, as are those of a chip."""
    notes = (note.partition(": ") for note in assumed)
    return [name_of(key.replace(".", "_")) + colon + value if colon else key for key, colon, value in notes]


def names_of(fields: list[str]) -> dict[str, str]:
    """Fields that would read alike stay as they are."""
    names = [name_of(field) for field in fields]
    return {field: name if names.count(name) == 1 else field for field, name in zip(fields, names, strict=True)}

"""A model's counts and the list of what is built in, for people."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flopcast.base.num import GIB
from flopcast.report.text import figure, listing, paragraph, short, table

Rows = Sequence[Mapping[str, Any]]


def model_text(model: Mapping[str, Any]) -> str:
    lines = [paragraph(f"{model['name']} ({model['model_type']})")]
    lines += [paragraph(text, f"  {label}", 14) for label, text in model_facts(model).items()]
    return "\n".join(lines + ([listing(model["assumed"], "; ", "  Assumed", 14)] if model["assumed"] else []))


def model_facts(model: Mapping[str, Any]) -> dict[str, str]:
    """By label. What the model does not have, such as an encoder's KV cache, is left out."""
    sizes, tied = model["sizes"], "tied" if model["tied_embeddings"] else "untied"
    counts = f"{model['parameters']:,} ({short(model['parameters'])})"
    shape = f"{model['layers']} layers, width {sizes['embed']:,}"
    if "ffn" in sizes:
        shape += f", MLP width {sizes['ffn']:,}"
    if "expert" in sizes:
        counts += f", of which a token uses {short(model['active_parameters'])}"
        shape += f"; {sizes['top_k']} of {sizes['expert']} experts of width {sizes['expert_ffn']:,}"
    towers = ", ".join(f"{name} {short(count)}" for name, count in model["tower_parameters"].items())
    halved = " (causal attention halved)" if model["kv_bytes_per_token"] or model["window"] else ""
    training = figure(model["model_flops_per_token"] / 1e9)
    forward = (figure(model[f"forward_{part}_flops_per_token"] / 1e9) for part in ("matmul", "attention"))
    facts = {
        "Parameters": counts,
        "Towers": f"{towers} of those" if towers else "",
        "Weights": f"{figure(2 * model['parameters'] / GIB)} GiB in 16 bits",
        "Shape": shape,
        "Attention": _attention(model),
        "Vocabulary": "" if "patch" in sizes else f"{sizes['vocab']:,}, {tied} embeddings",
        "Training": f"{training} GFLOP a token at length {model['seq_len']:,}{halved}",
        "Forward": "{} GFLOP a token in weight GEMMs, {} in attention".format(*forward),
        "KV cache": _kv_cache(model) if model["kv_bytes_per_sequence"] else "",
    }
    return {label: text for label, text in facts.items() if text}


def _attention(model: Mapping[str, Any]) -> str:
    sizes, text = model["sizes"], "none"
    if "head_dim" in sizes:
        text = f"{sizes['heads']} heads of {sizes['head_dim']}, {sizes['kv_heads']} KV heads"
    if "kv_rank" in sizes:
        text += f", from a latent of {sizes['kv_rank']}"
    if model["window"]:
        text += f"; {model['windowed_layers']} layers see a window of {model['window']:,}"
    if "scan_heads" in sizes:
        text += f"; other layers keep a state of {sizes['scan_heads']} x {sizes['scan_dim']} x {sizes['state']}"
    return text


def _kv_cache(model: Mapping[str, Any]) -> str:
    text = f"{model['kv_bytes_per_token']:,} bytes a token in 16 bits"
    if model["window"]:
        text += f", and {model['windowed_kv_bytes_per_token']:,} more for each token inside the window"
    states = ", with the states" if "scan_heads" in model["sizes"] else ""
    return f"{text}; {figure(model['kv_bytes_per_sequence'] / GIB)} GiB for {model['seq_len']:,} tokens{states}"


def builtins_text(listed: Mapping[str, Rows]) -> str:
    def names(rows: Rows) -> str:
        return listing([row["name"] for row in rows], ", ", indent=2)

    sections = {
        "models": ("Models (types and layers with --format json)", _models),
        "model_types": ("Model types that a config.json or a hub id may have", names),
        "gpus": ("GPUs (dense 16-bit TFLOP/s; links per direction; sources with --format json)", _gpus),
        "instances": ("Cloud instances (sources with --format json)", _instances)
        if len(listed) == 1
        else ("Families of cloud instances (`flopcast list instances` has the sizes)", _instance_families),
        "stacks": ("Software", _described),
        "libraries": ("Software for single kernels, beside those", names),
        "recipes": ("Number formats", _described),
    }
    return "\n\n".join(f"{sections[kind][0]}\n{sections[kind][1](rows)}" for kind, rows in listed.items())


def _models(models: Rows) -> str:
    """By family, with the size of each whose name does not give it."""
    families: dict[str, list[str]] = defaultdict(list)
    for model in sorted(models, key=lambda each: _family(each["name"])):
        name = model["name"]
        has_size = re.search(r"-[\d.]+[bt](-|$)", name)
        families[_family(name)].append(name if has_size else f"{name} ({short(model['parameters'])})")
    indent = 4 + max(map(len, families))
    return "\n".join(listing(names, ", ", f"  {family}", indent) for family, names in families.items())


def _family(name: str) -> str:
    return re.sub(r"(?<=[a-z]{3})\d.*", "", name.partition("-")[0])


def _gpus(gpus: Rows) -> str:
    rows = [["name", "TFLOP/s", "GB", "memory GB/s", "link GB/s", "watts", "also called"]]
    for gpu in gpus:
        figures = [gpu.get(key) for key in ("memory_gb", "memory_gb_s", "scale_up_gb_s_per_direction", "power_w")]
        peak = gpu.get("bf16_flops", gpu.get("fp16_flops")) / 1e12
        cells = ["-" if number is None else f"{number:,.0f}" for number in (peak, *figures)]
        rows.append([gpu["name"], *cells, ", ".join(gpu["aliases"])])
    return table(rows, "<>>>>><")


def _instances(instances: Rows) -> str:
    rows = [["name", "GPUs", "", "host GB", "network", "Gb/s"]]
    for instance in instances:
        gpus, memory, gbps = (f"{instance[key]:,g}" for key in ("gpus", "host_memory_gb", "gbps"))
        rows.append([instance["name"], gpus, instance["gpu"], memory, instance["scale_out"], gbps])
    return table(rows, "<><><>")


def _instance_families(instances: Rows) -> str:
    """The start of each name: g5 of g5.xlarge, a2 of a2-highgpu-1g, and Standard_NC of Standard_NC4as_T4_v3."""
    families: dict[str, dict[str, None]] = defaultdict(dict)
    for instance in instances:
        families[instance["cloud"]][re.sub(r"\..*|-[a-z]+-.*|(?<=_N.)\d.*", "", instance["name"])] = None
    return "\n".join(listing(list(names), ", ", f"  {cloud}", 16) for cloud, names in families.items())


def _described(rows: Rows) -> str:
    indent = 4 + max(len(row["name"]) for row in rows)
    return "\n".join(paragraph(row["description"], f"  {row['name']}", indent) for row in rows)

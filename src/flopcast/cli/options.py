"""The flags that commands share, and how they change a job."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click

from flopcast.base.errors import InputError
from flopcast.interop.job_files import LaunchJob, read_job, without_recipe
from flopcast.io.files import existing_path
from flopcast.job.edit import settings_of, with_fields
from flopcast.job.validate import checked_value
from flopcast.report.text import printable

F = TypeVar("F", bound=Callable[..., Any])

# Each flag sets one field of the job: its field, the form of its value (None for a switch), and its help.
Flags = dict[str, tuple[str, str | None, str]]
JOB_FLAGS: Flags = {
    "gpu": ("system.gpu", "NAME|FILE", "A GPU from `flopcast list`, or your own."),
    "gpus": ("system.gpus", "N", "How many."),
    "instance": ("system.instance", "NAME", "Or a cloud instance from `flopcast list instances`."),
    "nodes": ("system.nodes", "N", "How many machines, in place of --gpus."),
    "gpus-per-node": ("system.gpus_per_node", "N", "GPUs in one machine."),
    "scale-out": ("system.scale_out", "NAME", "infiniband, roce, efa, slingshot, ethernet or tcp."),
    "price": ("system.usd_per_gpu_hour", "USD", "Dollars per GPU-hour."),
    "purchase": ("system.ownership.purchase_usd", "USD", "Or what one GPU costs to buy, with its share of the host."),
    "megawatts": ("system.megawatts", "MW", "The facility's power, in place of --gpus."),
    "pue": ("system.pue", "X", "Facility energy over that of the GPUs."),
    "carbon": ("system.carbon_g_per_kwh", "G", "Grams of CO2 per kWh."),
    "failures": ("train.failures", None, "Count failures and checkpoints in the days; on by default."),
    "headroom": ("system.headroom_gib", "GIB", "Memory to leave free on every GPU, in place of a search's margin."),
    "software": ("software", "NAME|FILE", "The training stack, or your own profile; megatron by default."),
    "calibration": ("calibration", "FILE", "Constants from `flopcast calibrate`."),
    "seq-len": ("train.seq_len", "N", "Tokens per sequence; 8k is 8,192."),
    "batch-tokens": ("train.batch_tokens", "N", "Tokens per step; 4M is 4,194,304."),
    "global-batch": ("train.global_batch", "N", "Or sequences per step."),
    "tokens": ("train.tokens", "N", "Tokens in the whole run; 15T is 15e12."),
    "examples": ("train.examples", "N", "Or the examples in your dataset; 50k is 50,000."),
    "lengths": ("train.lengths", "MEAN|FILE", "Tokens in an example: their mean, or a file of them."),
    "epochs": ("train.epochs", "N", "Passes over the dataset."),
    "precision": ("train.precision", "NAME", "bf16, fp8-tensorwise, ...; see `flopcast list recipes`."),
    "attention": ("train.attention", "NAME", "flash or unfused."),
    "optimizer": ("train.optimizer", "NAME", "adam, muon or sgd."),
    "lora-rank": ("train.lora_rank", "N", "Train only adapters of this rank."),
    "frozen-dtype": ("train.frozen_dtype", "NAME", "Of the weights under LoRA; nf4 is QLoRA."),
    "research": ("research", None, "Also search what the software cannot launch."),
    "dp": ("plan.dp", "N", "Data-parallel degree."),
    "tp": ("plan.tp", "N", "Tensor-parallel degree."),
    "pp": ("plan.pp", "N", "Pipeline degree."),
    "cp": ("plan.cp", "N", "Context-parallel degree."),
    "ep": ("plan.ep", "N", "Expert-parallel degree."),
    "expert-tp": ("plan.expert_tp", "N", "Tensor-parallel degree of the experts."),
    "micro-batch": ("plan.micro_batch", "N", "Sequences per micro-batch."),
    "schedule": ("plan.schedule", "NAME", "1f1b, interleaved, gpipe, zero-bubble or dualpipe."),
    "virtual-stages": ("plan.virtual_stages", "N", "Pipeline chunks per GPU."),
    "stage-layers": ("plan.stage_layers", "N,N,...", "Layers on each GPU of the pipeline."),
    "zero": ("plan.zero", "0..3", "ZeRO stage."),
    "shard-group": ("plan.shard_group", "N", "GPUs that share one sharded copy (HSDP)."),
    "recompute": ("plan.recompute", "NAME", "Activation checkpointing: none, selective or full."),
    "recompute-layers": ("plan.recompute_layers", "N", "How many of each GPU's layers are recomputed."),
    "cp-style": ("plan.cp_style", "NAME", "ring, all-to-all or all-gather."),
    "sequence-parallel": ("plan.sequence_parallel", None, "Split norms and residuals over tp."),
    "tp-overlap": ("plan.tp_overlap", None, "Overlap tensor-parallel communication."),
    "dp-overlap": ("plan.dp_overlap", None, "Overlap data-parallel communication."),
    "ep-overlap": ("plan.ep_overlap", None, "Overlap the experts' all-to-alls."),
    "tp-style": ("plan.tp_style", "NAME", "1d, summa or summa-attention."),
    "panels": ("plan.panels", "N", "Of each SUMMA GEMM."),
    "offload": ("plan.offload", "NAME", "To the host: none, optimizer, or parameters too."),
    "offload-activations": ("plan.offload_activations", None, "Keep saved activations on the host."),
}
_MACHINE = ("gpus", "instance", "nodes", "gpus-per-node", "scale-out")
_SHARED = (*_MACHINE, "purchase", "megawatts", "headroom", "calibration", "tp", "pp", "ep", "expert-tp")
SERVE_FLAGS: Flags = {
    "gpu": ("system.gpu", "NAME[,NAME]", "A GPU from `flopcast list` or a file; several are compared."),
    "price": ("system.usd_per_gpu_hour", "USD[,USD]", "Dollars per GPU-hour, for each GPU named; or h100=2.5,b200=5."),
    "software": ("software", "NAME|FILE", "vllm (the default), sglang, trtllm, NAME@RELEASE or your own profile."),
    "input-len": ("serve.input_len", "N", "Tokens in a prompt, on average; 2k is 2,048."),
    "output-len": ("serve.output_len", "N", "Tokens in an answer, on average."),
    "length-spread": ("serve.length_spread", "SHARE", "Lengths vary by this share either way."),
    "rate": ("serve.rate", "N", "Requests a second."),
    "hourly-rates": ("serve.hourly_rates", "N,N,...", "Or requests a second in each hour, for an elastic fleet too."),
    "concurrency": ("serve.concurrency", "N|max", "Or requests in flight; max queues all at once."),
    "trace": ("serve.trace", "FILE", "Or your own arrivals and lengths, in CSV or JSON Lines."),
    "requests": ("serve.requests", "N", "How many in all."),
    "ttft": ("serve.max_ttft_s", "TIME", "The most time to the first token, as 1s."),
    "tpot": ("serve.max_tpot_s", "TIME", "The most time for each later token, as 30ms."),
    "limits-on": ("serve.limits_on", "NAME", "mean (the default), p50, p90, p95 or p99."),
    "spare-capacity": ("serve.spare_capacity", "SHARE", "Kept free within the limits; 0.1 by default, 0 for none."),
    "weights": ("serve.weights", "NAME[,NAME]", "bf16, fp16, fp8, int8, int4, nvfp4 or mxfp4; several are compared."),
    "kv-cache": ("serve.kv_cache", "NAME[,NAME]", "bf16, fp16, fp8 or int8; several are compared."),
    "batching": ("serve.batching", "NAME", "continuous or static."),
    "max-batch-tokens": ("serve.max_batch_tokens", "N", "The token budget of a step."),
    "max-batch-size": ("serve.max_batch_size", "N", "The most requests in a step."),
    "max-model-len": ("serve.max_model_len", "N", "The longest context that must fit."),
    "gpu-memory-utilization": ("serve.gpu_memory_utilization", "SHARE", "As the engine means it."),
    "prefix-hit-rate": ("serve.prefix_hit_rate", "SHARE", "Of the prompt tokens, already in the cache."),
    "shared-prefix-len": ("serve.shared_prefix_len", "N", "Tokens of each prompt that it shares with others."),
    "prefix-groups": ("serve.prefix_groups", "N", "How many different prefixes there are."),
    "turns": ("serve.turns", "N", "Requests in a session."),
    "think-time": ("serve.think_time_s", "TIME", "The mean pause between turns, as 10s."),
    "routing": ("serve.routing", "NAME", "random, round-robin, least-loaded or cache-aware."),
    "kv-offload": ("serve.kv_offload_gb", "GB", "Host memory of each replica for cached prefixes."),
    "draft-tokens": ("serve.draft_tokens", "N", "Speculative decoding: tokens drafted a step."),
    "draft-acceptance": ("serve.draft_acceptance", "SHARE", "The chance that a drafted token is accepted."),
    "disaggregated": ("serve.disaggregated", None, "Size separate pools for prefill and decode."),
    "prefill-gpu": ("plan.prefill.gpu", "NAME|FILE", "Another GPU for a separate prefill pool."),
    "prefill-price": ("plan.prefill.usd_per_gpu_hour", "USD", "Dollars for an hour of that GPU."),
    "redundant-experts": ("serve.redundant_experts", "N", "Copies of popular experts in each layer, at least."),
    **{name: JOB_FLAGS[name] for name in _SHARED},
    "dp": ("plan.dp", "N", "Replicas."),
    "attention-dp": ("plan.attention_dp", None, "The tp GPUs each take their own requests through attention."),
    "ep-overlap": ("plan.ep_overlap", None, "Two batches hide each other's dispatch to the experts."),
}
RESPONSE_FLAGS: Flags = {
    "oversampling": ("rl.oversampling", "N", "Rollouts generated for each one trained on; 3 in dapo."),
    "prompt-len": ("rl.prompt_len", "N", "Tokens in a prompt, on average."),
    "response-len": ("rl.response_len", "N", "Tokens in a response, on average; 4k is 4,096."),
    "longest-response": ("rl.longest_response", "N", "Tokens in a step's longest response, or the cap on them."),
}
# A file may hold any kind of job, so its command also takes these, which its help leaves out.
_OF_OTHER_JOBS = {name: row for name, row in (SERVE_FLAGS | RESPONSE_FLAGS).items() if name not in JOB_FLAGS}
_LISTS = {"serve.weights": "serve.other_weights", "serve.kv_cache": "serve.other_kv_caches"}
_LIKELY_MS = {"ttft": 100, "tpot": 5}  # a bare number from here on was hardly meant as seconds

instance_option = click.option("--instance", metavar="NAME", help="Or the GPU of this cloud instance.")
model_option = click.option("--model", metavar="MODEL", help="A preset, a config.json or its folder, or a hub id.")
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="FIELD=VALUE",
    help="Set any field of the job, as in train.seq_len=32k or system.gpu.memory_gb=96.",
)


def _trust(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given:
        from flopcast.models.importing import TRUST_REMOTE_CODE

        token = TRUST_REMOTE_CODE.set(True)
        context.call_on_close(lambda: TRUST_REMOTE_CODE.reset(token))


trust_option = click.option(
    "--trust-remote-code",
    is_flag=True,
    expose_value=False,
    callback=_trust,
    help="Run a checkpoint's own code, if its type has no table.",
)
top_option = click.option("--top", default="5", metavar="N", show_default=True, help="How many layouts to show.")


def flag_options(flags: Flags, hidden: Collection[str] = ()) -> Callable[[F], F]:
    def decorated(command: F) -> F:
        command = set_option(trust_option(command))
        for flag, (_, form, text) in reversed(flags.items()):
            spelling = f"--{flag}" if form else f"--{flag}/--no-{flag}"
            command = click.option(spelling, default=None, metavar=form, help=text, hidden=flag in hidden)(command)
        return command

    return decorated


def job_options(command: F) -> F:
    return flag_options(JOB_FLAGS | _OF_OTHER_JOBS, hidden=_OF_OTHER_JOBS)(command)


def overrides(flags: dict[str, Any], table: Flags = JOB_FLAGS) -> dict[str, Any]:
    """The job's fields that the flags set, by dotted name. `--set` comes last, so it wins."""
    if table is JOB_FLAGS and "," in (gpus := flags["gpu"] or "") and not existing_path(gpus):
        raise InputError(
            f"--gpu: takes one GPU here; to compare, run `flopcast whatif JOB --compare {printable(gpus)}`."
        )
    given = _given(flags, table | _OF_OTHER_JOBS if table is JOB_FLAGS else table)
    model = {} if flags["model"] is None else {"model": flags["model"]}
    for flag, least in _LIKELY_MS.items():
        if (text := flags.get(flag) or "").isdecimal() and float(text) >= least:
            raise InputError(f"--{flag}: {text} has no unit; write {text}ms, or {text}s.")
    return model | given | _lists_in(given) | settings_of(flags["settings"])


def _given(flags: dict[str, Any], table: Flags) -> dict[str, Any]:
    values = {field: flags.get(flag.replace("-", "_")) for flag, (field, _, _) in table.items()}
    return {field: value for field, value in values.items() if value is not None}


def _lists_in(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of the flags that take several values."""
    fields: dict[str, Any] = {}
    for first, others in _LISTS.items():
        if "," in given.get(first, ""):
            fields[first], *fields[others] = (each.strip() for each in given[first].split(","))
    if "serve.hourly_rates" in given:
        fields["serve.hourly_rates"] = given["serve.hourly_rates"].split(",")
    return fields


def is_file_of_job(model: str) -> bool:
    """Whether a job or a launch configuration stands in MODEL's place. A model's name loads no readers."""
    if not existing_path(without_recipe(model)):
        return False
    from flopcast.cli.files import command_of

    return command_of(model) in ("run", "search")


def job_from(file: str | None, flags: dict[str, Any]) -> Any:
    """The job in the file, if there is one, under the flags."""
    for flag, row in _OF_OTHER_JOBS.items():
        if file is None and _given(flags, {flag: row}):
            command = "serve" if flag in SERVE_FLAGS else "rl"
            raise InputError(f"--{flag}: is not for training; leave it out, or use `flopcast {command}`.")
    fields = overrides(flags)
    found = with_fields({}, fields) if file is None else read_job(file, fields)
    return found if isinstance(found, dict) else LaunchJob(found)


def is_model(name: str) -> bool:
    """Whether a model stands in FILE's place: a name that is no file's, a checkpoint's folder, or a model's config."""
    if path := existing_path(without_recipe(name)):
        from flopcast.cli.files import command_of

        return path.is_dir() or (path.is_file() and command_of(name) == "model")
    return name != "-" and Path(name).suffix.lower() not in (".yaml", ".yml", ".json", ".toml", ".sh", ".py")


def job_of_model(model: str, flags: dict[str, Any]) -> Any:
    """A training or a serving job, as the flags have it."""
    if flags["model"]:
        raise InputError(f"cannot read {printable(model)}: there is no such file; check the path.")
    return with_fields({}, overrides(flags | {"model": model}))


def field_named(name: str) -> str:
    """The field that a flag, or a key of a datasheet or a chip file, stands for. Any other name is a field already."""
    if flag := (_OF_OTHER_JOBS | JOB_FLAGS).get(name.lstrip("-").replace("_", "-")):
        return flag[0]
    from flopcast.hardware.chip import Figures
    from flopcast.hardware.silicon.fields import PARTS, WHOLE

    return f"system.gpu.{name}" if name.partition(".")[0] in (*Figures.__struct_fields__, *WHOLE, *PARTS) else name


def doubling_range(text: str, annotation: Any, field: str) -> list[int]:
    """One size, or those of a range such as 1k..32k."""
    first, is_range, last = text.partition("..")
    low, high = (checked_value(end, annotation, field) for end in (first, last if is_range else first))
    if high < low:
        raise InputError(f"{field}: the range ends at {high}, below its start {low}; swap them.")
    return [low << doublings for doublings in range(32) if low << doublings <= high]

"""The flags that commands share, and how they change a job."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from flopcast.base.errors import InputError
from flopcast.interop.job_files import LaunchJob, read_job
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


def flag_options(flags: Flags) -> Callable[[F], F]:
    def decorated(command: F) -> F:
        command = set_option(trust_option(command))
        for flag, (_, form, text) in reversed(flags.items()):
            spelling = f"--{flag}" if form else f"--{flag}/--no-{flag}"
            command = click.option(spelling, default=None, metavar=form, help=text)(command)
        return command

    return decorated


def job_options(command: F) -> F:
    return flag_options(JOB_FLAGS)(command)


def overrides(flags: dict[str, Any], table: Flags = JOB_FLAGS) -> dict[str, Any]:
    """The job's fields that the flags set, by dotted name. `--set` comes last, so it wins."""
    if table is JOB_FLAGS and "," in (gpus := flags["gpu"] or "") and not existing_path(gpus):
        raise InputError(
            f"--gpu: takes one GPU here; to compare, run `flopcast whatif JOB --compare {printable(gpus)}`."
        )
    fields = {"model": flags["model"]} | {field: flags[flag.replace("-", "_")] for flag, (field, _, _) in table.items()}
    return {field: value for field, value in fields.items() if value is not None} | settings_of(flags["settings"])


def job_from(file: str | None, flags: dict[str, Any]) -> Any:
    """The job in the file, if there is one, under the flags."""
    fields = overrides(flags)
    found = with_fields({}, fields) if file is None else read_job(file, fields)
    return found if isinstance(found, dict) else LaunchJob(found)


def doubling_range(text: str, annotation: Any, field: str) -> list[int]:
    """One size, or those of a range such as 1k..32k."""
    first, is_range, last = text.partition("..")
    low, high = (checked_value(end, annotation, field) for end in (first, last if is_range else first))
    if high < low:
        raise InputError(f"{field}: the range ends at {high}, below its start {low}; swap them.")
    return [low << doublings for doublings in range(32) if low << doublings <= high]

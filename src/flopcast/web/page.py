"""What the page asks for. The words and charts are the reports' own; these routes are not a public interface."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from msgspec import Meta, Struct

from flopcast.base.errors import InputError
from flopcast.calibration.diagnosis.verdict import diagnose
from flopcast.interop.launch.exporting import SERVING_TARGETS, TRAINING_TARGETS, Exported, export_launch, is_for
from flopcast.interop.launch.importing import Configuration
from flopcast.interop.launch.improving import improve
from flopcast.interop.launch.text import yaml_text
from flopcast.io.files import read_text
from flopcast.job.schema import Objective, Recompute, Rl, Routing, Schedule, Statistic
from flopcast.precision.recipe import load_recipe, recipe_names
from flopcast.report.diagnosis import diagnosis_page
from flopcast.report.plain_words import SECTIONS
from flopcast.report.text import short, software_name
from flopcast.report.visual.chart import Chart, built
from flopcast.results.result import amended
from flopcast.software.engine import engine_names
from flopcast.software.frameworks import FRAMEWORKS
from flopcast.software.stacks import stack_names
from flopcast.web.api import Export, JobRequest, bounded, compared
from flopcast.web.dropped import Dropped
from flopcast.web.facts import Row, side_by_side
from flopcast.web.form import Flags, Form, shown_job
from flopcast.web.opening import opened
from flopcast.web.repricing import searched
from flopcast.web.view import row_plots, view_of
from flopcast.workloads.dispatch import predict
from flopcast.workloads.rl.resolve import NEWEST_VERL

_FROZEN = [("", "16-bit"), ("nf4", "4-bit (QLoRA)"), ("int8", "8-bit"), ("gptq-int4", "GPTQ 4-bit")]


class Context(NamedTuple):
    flags: Flags
    dropped: Dropped


class Values(Struct, frozen=True):
    values: dict[str, Any]


class Charts(JobRequest, frozen=True):
    names: list[str]


class Pair(Struct, frozen=True):
    jobs: Annotated[list[dict[str, Any]], Meta(min_length=2, max_length=2)]
    forms: Annotated[list[dict[str, Any]], Meta(max_length=2)] = []  # the values behind them, if they differ


class Logged(JobRequest, frozen=True):
    log: str


class Upload(Struct, frozen=True):
    name: str
    answers: dict[str, Any] = {}


def start(listed: Mapping[str, list[dict[str, Any]]], flags: Flags) -> dict[str, Any]:
    """What the form offers. `listed` is what is built in."""
    gpus, clouds = defaultdict(list), defaultdict(list)
    for gpu in listed["gpus"]:
        gpus[gpu["architecture"]].append((gpu["name"], gpu["name"]))
    for each in listed["instances"]:
        clouds[each["cloud"]].append((each["name"], f"{each['name']} ({each['gpus']} × {each['gpu']})"))
    choices = {
        "gpu": list(gpus.items()),
        "instance": [("", "none"), *clouds.items()],
        "scale-out": _choices("usual", ("infiniband", "roce", "efa", "slingshot", "ethernet", "tcp")),
        "train software": _choices("megatron", stack_names()),
        "finetune software": [("transformers", "Trainer, TRL, Axolotl"), *_choices("transformers", stack_names())[1:]],
        "rl software": _choices(NEWEST_VERL, FRAMEWORKS.names()),
        "serve software": _choices("vllm", engine_names()),
        "precision": _choices("16-bit", (name for name in recipe_names() if load_recipe(name).trains)),
        "schedule": _choices("search", get_args(Schedule)),
        "recompute": _choices("search", get_args(Recompute)),
        "frozen-dtype": _FROZEN,
        "train.objective": [("", "supervised"), *_choices("causal", get_args(Objective))[1:]],
        "train.packing": [("", "padded"), ("true", "packed")],
        "algorithm": _choices("grpo", _names_of(Rl, "algorithm")),
        "engine": _choices("vllm", ("sglang", "trtllm")),
        "trainer": _choices("usual", _names_of(Rl, "trainer")),
        "limits-on": _choices("mean", get_args(Statistic)),
        "weights": _choices("as published", ("bf16", "fp8", "int8", "int4", "nvfp4", "mxfp4")),
        "kv-cache": _choices("default", ("bf16", "fp16", "fp8", "int8")),
        "routing": _choices("usual", get_args(Routing)),
    }
    return {
        "choices": choices,
        "models": {model["name"]: short(model["parameters"]) for model in listed["models"]},
        "instances": {each["name"]: {"gpu": each["gpu"], "gpus": each["gpus"]} for each in listed["instances"]},
        "fields": [f"{section}.{name}" for section, record in SECTIONS.items() for name in record.__struct_fields__],
        "flags": {**flags, "finetune": flags["train"]},
        "targets": {"train": TRAINING_TARGETS, "serve": SERVING_TARGETS},
    }


def _choices(default: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """The first leaves the field out, so that the result lists it as assumed."""
    return [("", default), *((name, name) for name in names if name != default)]


def _names_of(section: type[Struct], field: str) -> tuple[str, ...]:
    """Of a field that is one of some names, or left out."""
    return get_args(get_args(get_type_hints(section)[field])[0])


def _view(asked: Values, context: Context) -> dict[str, Any]:
    form = Form(asked.values, context.flags)
    plain = form.job()
    job = shown_job(plain)
    found: Any
    if form.launch:
        file = Configuration(read_text(form.launch), fields := form.launch_fields(), form.launch)
        bounded(file.imported().complete())
        found, command = improve(file), form.launch_command(fields)
    else:
        found, command = compared(job, form.offers) if form.is_comparison else searched(job), form.command()
    return view_of(found) | {"command": command, "job_file": yaml_text(plain)}


def _charts(asked: Charts, _: Context) -> dict[str, Chart]:
    return built(plot for plot in row_plots(predict(shown_job(asked.job))) if plot.name in asked.names)[0]


def _pair(asked: Pair, context: Context) -> dict[str, list[Row]]:
    inputs = [Form(values, context.flags).typed() for values in asked.forms]
    return {"facts": side_by_side([predict(shown_job(job)) for job in asked.jobs], inputs)}


def _open(upload: Upload, context: Context) -> dict[str, Any]:
    """`named` are the other files that were read for it."""
    answer = opened(upload.name, upload.answers)
    return answer | {"named": sorted(set(context.dropped.read) - {upload.name})}


def _export(asked: Export, _: Context) -> Exported:
    job = bounded(asked.job)
    if not job.software or is_for(job, asked.to):
        return export_launch(job, asked.to)
    try:
        exported = export_launch(job, asked.to)
    except InputError as error:
        raise InputError(f"{error} To search what {asked.to} can run, choose it in the form.") from None
    other = f"The forecast is for {software_name(job.software)}. This is for {asked.to}, which runs at another speed."
    return amended(exported, warnings=[other, *exported.warnings])


ROUTES: dict[str, tuple[type[Struct], Callable[[Any, Context], object]]] = {
    "/page/view": (Values, _view),
    "/page/charts": (Charts, _charts),
    "/page/pair": (Pair, _pair),
    "/page/diagnose": (Logged, lambda asked, _: diagnosis_page(diagnose(shown_job(asked.job), asked.log))),
    "/page/open": (Upload, _open),
    "/page/plan": (JobRequest, lambda asked, _: {"text": yaml_text(asked.job), "file_name": "plan.yaml"}),
    "/page/export": (Export, _export),
}

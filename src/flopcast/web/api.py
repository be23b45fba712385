"""The JSON API: each route calls the function behind a command, on a job of bounded size."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from flopcast.base.errors import InputError
from flopcast.interop.launch.exporting import export_launch
from flopcast.interop.launch.importing import import_launch
from flopcast.job.schema import Job, model_parallel_gpus
from flopcast.job.validate import checked_job
from flopcast.studies.compare import GpuComparison, compare_gpus
from flopcast.workloads.dispatch import predict, search

MOST_GPUS = 2**17
MOST_KINDS = 8  # of GPU, in one comparison
MOST_PLANS = 20
MOST_REQUESTS = 2**17  # of a serving load


class JobRequest(Struct, frozen=True):
    job: dict[str, Any]


class Search(JobRequest, frozen=True):
    top: Annotated[int, Meta(ge=1, le=MOST_PLANS)] = 5


class Compare(JobRequest, frozen=True):
    gpus: list[Any]


class Export(JobRequest, frozen=True):
    to: str


class Import(Struct, frozen=True):
    text: Any  # checked below: a `str` field would lose the indentation of its first line
    fields: dict[str, Any] | None = None


def bounded(raw: object) -> Job:
    """The checked job, if it is one that a shared server should take on."""
    job = checked_job(raw)
    plan = job.plan
    _at_most("system.gpus", job.system.gpus or 1, MOST_GPUS)
    _at_most("plan", (plan.dp or 1) * model_parallel_gpus(plan), MOST_GPUS, " GPUs")
    if job.serve:
        _at_most("serve.requests", job.serve.requests or 1, MOST_REQUESTS)
        _at_most("serve.other_gpus", len(job.serve.other_gpus or ()), MOST_KINDS - 1)
        choices = job.serve.other_gpus, job.serve.other_weights, job.serve.other_kv_caches
        _at_most("serve", math.prod(1 + len(each or ()) for each in choices), MOST_KINDS, " choices of GPU and format")
    return job


def compared(job: object, gpus: Sequence[Any]) -> GpuComparison:
    _at_most("gpus", len(gpus), MOST_KINDS, " kinds")
    return compare_gpus(bounded(job), gpus)


def _at_most(field: str, size: int, limit: int, unit: str = "") -> None:
    if size > limit:
        raise InputError(f"{field}: {size:,}{unit} is over this server's limit of {limit:,}; use the command line.")


def _imported(asked: Import) -> object:
    if not isinstance(asked.text, str):
        raise InputError("text: expected the content of a launch configuration, as one string.")
    return import_launch(asked.text, asked.fields)


ROUTES: dict[str, tuple[type[Struct], Callable[[Any], object]]] = {
    "/api/run": (JobRequest, lambda asked: predict(bounded(asked.job))),
    "/api/search": (Search, lambda asked: search(bounded(asked.job), asked.top)),
    "/api/compare": (Compare, lambda asked: compared(asked.job, asked.gpus)),
    "/api/import": (Import, _imported),
    "/api/export": (Export, lambda asked: export_launch(bounded(asked.job), asked.to)),
}

"""A diagnosis as text and as a page."""

from flopcast.calibration.diagnosis.faults import Cause
from flopcast.calibration.diagnosis.matching import Timing
from flopcast.calibration.diagnosis.verdict import Diagnosis
from flopcast.report.text import assumed_text, detail, duration, joined, listing, paragraph, software_name, table
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, capitalized, ranged, tables_of, times

_MOST_CAUSES = 3  # that are explained without --details
_TRUST = "The causes are inferred from a forecast. Make the check beside each before you act on it."
_LABELS = {
    "other_kernels": "other kernels",
    "communication": "exposed communication",
    "copies": "copies to and from the host",
    "allocator": "idle, in the allocator",
    "data_loader": "idle, in the data loader",
    "host": "idle, waiting for the host",
    "all_to_all": "all_to_all, sends and receives",
    "other_collectives": "others",
}


def diagnosis_text(found: Diagnosis) -> str:
    job = found.job
    causes = [
        "\n".join(
            [
                f"{number}. {_name(cause).capitalize()}: {_cost(found, cause)}",
                paragraph(cause.evidence, indent=3),
                paragraph(f"Check: {cause.check}", indent=3),
            ]
        )
        for number, cause in enumerate(found.causes, 1)
    ]
    others = [_name(cause) for cause in found.causes[_MOST_CAUSES:]]
    return joined(
        paragraph(f"{found.model_name} on {job.system.gpus:,} x {found.gpu_name}, {software_name(job.software)}"),
        paragraph(_summary(found)),
        *causes[:_MOST_CAUSES],
        detail(joined(*causes[_MOST_CAUSES:]), listing(others, ", ", "Less likely:", 13) if others else ""),
        detail(_timings("Where a step goes", found.parts)) if causes else _timings("Where a step goes", found.parts),
        detail(_timings("Collectives, overlapped or not", found.collectives)),
        assumed_text(found.assumed),
    )


def diagnosis_page(found: Diagnosis) -> Page:
    causes = [
        {"cause": _name(cause), "costs": _cost(found, cause)}
        | {"evidence": cause.evidence, "what to check": cause.check}
        for cause in found.causes
    ]
    parts = [dict(zip(("part", "measured", "forecast"), _cells(part), strict=True)) for part in found.parts]
    measured_s, forecast_s, most_s = found.measured_step_time_s, found.forecast_step_time_s, found.normal_step_time_s[1]
    figures = [
        Figure(
            "Measured step", duration(measured_s), f"{times(measured_s / forecast_s)} the forecast", measured_s > most_s
        ),
        Figure("Forecast step", duration(forecast_s), f"a healthy mean is up to {duration(most_s)}"),
        *(Figure("Likeliest cause", capitalized(_name(cause)), _cost(found, cause)) for cause in found.causes[:1]),
    ]
    return Page(
        kind="Diagnosis",
        title=f"{found.model_name} on {found.job.system.gpus:,} × {found.gpu_name}",
        subtitle=software_name(found.job.software),
        verdict=_summary(found),
        is_bad=not found.is_normal,
        figures=figures,
        trust=_TRUST if causes else "",
        tables=tables_of("Causes, likeliest first", causes) + tables_of("Where a step goes", parts),
        assumed=found.assumed,
        warnings=found.warnings,
        job=found.job,
    )


def diagnosis_plots(found: Diagnosis) -> list[Plot]:
    return [Plot("step_time", lambda: _step_time(found))]


def _step_time(found: Diagnosis) -> Chart | None:
    measured_s, forecast_s, normal_s = found.measured_step_time_s, found.forecast_step_time_s, found.normal_step_time_s
    rows = [
        Bar("measured", measured_s, duration(measured_s), "measured"),
        Bar("forecast", forecast_s, ranged(forecast_s, normal_s), "forecast", normal_s),
    ]
    note = "The thin line is the range of healthy runs."
    return bar_chart("Step time", note, rows, {"measured": "amber", "forecast": "blue"}, wide=True)


def _summary(found: Diagnosis) -> str:
    measured_s, (least_s, most_s) = found.measured_step_time_s, found.normal_step_time_s
    verdict = "Not normal" if not found.is_normal else "Normal" if measured_s >= least_s else "Faster than expected"
    over = f" over {found.steps:,} steps" if found.steps > 1 else ""
    # A fault can show in the pattern of the steps or in a trace, while their mean is that of a healthy run.
    limit = f"Healthy runs take up to {duration(most_s)}. " if found.is_normal or measured_s > most_s else ""
    return (
        f"{verdict}: a step takes {duration(measured_s)}{over}, "
        f"{measured_s / found.forecast_step_time_s:.2f} times the forecast of {duration(found.forecast_step_time_s)}. "
        f"{limit}{found.observation}"
    )


def _name(cause: Cause) -> str:
    return cause.cause.replace("_", " ")


def _cost(found: Diagnosis, cause: Cause) -> str:
    return f"{'' if found.parts else 'up to '}{duration(cause.seconds)} a step"


def _cells(timing: Timing) -> list[str]:
    times = (duration(time_s) if time_s else "-" for time_s in (timing.measured_s, timing.forecast_s))
    return [_LABELS.get(timing.name, timing.name), *times]


def _timings(title: str, timings: list[Timing]) -> str:
    return f"{title}\n{table([['', 'measured', 'forecast'], *map(_cells, timings)], '<>>')}" if timings else ""

"""A derived chip, and an optimised one, as text and as pages with charts."""

from __future__ import annotations

import json
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import structs

from flopcast.hardware.silicon.budgets import RESOURCES, UNITS
from flopcast.hardware.silicon.records import ChipDesign, Part, Use
from flopcast.interop.launch.text import yaml_text
from flopcast.report.field_names import name_of, with_named_keys
from flopcast.report.text import assumed_text, detail, figure, joined, keyed_table, listing, paragraph, stacked, table
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, capitalized, optional_figure, sentence, tables_of, times
from flopcast.results.evidence import general_error

if TYPE_CHECKING:
    from flopcast.studies.chips.search import ChipOptimum

_COUNTED = {"core": "units", "hbm": "stacks", "scale_up": "wires", "scale_out": "wires"}
_SPLIT = ("dp", "tp", "pp", "cp", "ep")
_HEADLINES = ("core", "hbm", "scale_up")
_PART_NAMES = {"core": "matrix units", "scale_out": "scale-out links"}
_TRUST = "No measurement covers a derived chip. Its figures are only as good as the technology in its file."


def chip_text(design: ChipDesign) -> str:
    return joined(
        _title(design), _parts(design), _bounds(design), detail(_budgets(design)), assumed_text(design.assumed)
    )


def _gain_text(found: ChipOptimum) -> str:
    if found.gain is None:
        return "runs the jobs that the start could not"
    if found.gain > 1:
        doubt = ", which is too close to call" if found.gain <= 1 + general_error("layout_error") else ""
        return f"takes {1 - 1 / found.gain:.1%} less {found.objective} than the start{doubt}"
    return "is no better than the start"


def optimum_text(found: ChipOptimum) -> str:
    title = f"The best of {found.trials:,} splits of {found.start.name} (seed {found.seed}) {_gain_text(found)}."
    layouts = [f"{job.name}: {_layout(job.result)}" for job in found.workloads if job.result.job.kernel is None]
    notes = [listing(items, "; ", label, 9) for label, items in (("Layouts", layouts), ("Held", found.held)) if items]
    jobs = keyed_table([row | {"job": row["job"][:30]} for row in _job_rows(found)], "job", "unit")
    best = detail(joined(_title(found.best), _parts(found.best), _bounds(found.best)))
    return joined(paragraph(title), jobs, _changes(found), "\n".join(notes), best, assumed_text(found.assumed))


def _job_rows(found: ChipOptimum) -> list[dict[str, str]]:
    return [
        {"job": job.name, "weight": f"{job.weight:.0%}", "start": "fails" if job.start is None else figure(job.start)}
        | {"best": figure(job.best), "unit": job.unit}
        for job in found.workloads
    ]


def chip_rows(design: ChipDesign) -> list[dict[str, Any]]:
    return [{"part": name} | part.to_dict() for name, part in design.parts.items()]


def _title(design: ChipDesign) -> str:
    facts = [_dies_text(design), f"{figure(design.power_w.available)} W"]
    if (limit_w := design.gpu["power_w"]) != design.power_w.available:
        facts[-1] += f" under a limit of {figure(limit_w)} W"
    return stacked(paragraph(f"{design.name}: {', '.join(facts)}"), paragraph(_price_text(design)))


def _price_text(design: ChipDesign) -> str:
    if design.price_usd is None:
        return ""
    hourly = f"${figure(design.usd_per_hour or 0)} an hour before electricity"
    return f"${figure(design.price_usd)}, or {hourly}, with {design.die_yield:.0%} of the dies good"


def _dies_text(design: ChipDesign) -> str:
    count = design.dies.count
    return f"{'a die' if count == 1 else f'{count} dies'} of {design.dies.die_mm2:,.4g} mm2"


def _parts(design: ChipDesign) -> str:
    rows = [["part", "count", "voltage", "clock", "size", "rate"]]
    for name, part in design.parts.items():
        if part.rate_bound:
            count = f"{part.count:,} {_COUNTED.get(name, 'banks')}" if part.count else "-"
            clock = f"{figure(part.clock_hz / 1e9)} GHz" if part.clock_hz else ""
            voltage = f"{part.voltage_v:.3f} V" if part.voltage_v else ""
            rows.append([name, count, voltage, clock, _size_text(part), _rate(part)])
    return table(rows, "<>>>>>")


def _bounds(design: ChipDesign) -> str:
    def bounds(name: str, part: Part) -> list[str]:
        named = {_COUNTED.get(name, "banks"): part.count_bound} | ({"wires": part.wires_bound} if part.wires else {})
        named["clock" if part.voltage_v else "rate"] = part.rate_bound
        return [f"{what} {'given' if bound == 'given' else f'by {bound}'}" for what, bound in named.items() if bound]

    lines = [f"  {name:<9}  {', '.join(bounds(name, part))}" for name, part in design.parts.items() if part.rate_bound]
    return "\n".join(["What binds", *lines])


def _budgets(design: ChipDesign) -> str:
    rows = [["", *(f"{resource}, {unit}" for resource, unit in UNITS.items())]]
    rows += [[name, *(_use(part.use_of(resource)) for resource in RESOURCES)] for name, part in design.parts.items()]
    totals = [design.total_of(resource) for resource in RESOURCES]
    rows.append(["all", *(_use(Use(total.used, total.budget)) for total in totals)])
    rows.append(["chip has", *(_amount(total.available) for total in totals)])
    if design.package_mm2:
        rows.append(["package", _use(design.package_mm2), "", ""])
    return f"Used of budgeted\n{table(rows, '<>>>')}"


def _changes(found: ChipOptimum) -> str:
    def change(name: str, resource: str) -> str:
        before, after = (design.parts[name].use_of(resource) for design in (found.start, found.best))
        return f"{_amount(before.budget)} -> {_amount(after.budget):>6}" if before and after and before.budget else ""

    rows = [["", *(f"{resource}, {unit}" for resource, unit in UNITS.items())]]
    rows += [[name, *(change(name, resource) for resource in RESOURCES)] for name in found.best.parts]
    return f"Budgets, from the start to the best\n{table(rows, '<>>>')}"


def _layout(result: Any) -> str:
    plan = result.job.plan
    degrees = ", ".join(f"{axis} {degree}" for axis in _SPLIT if (degree := getattr(plan, axis) or 1) > 1)
    return degrees or "one GPU"


def _use(use: Use | None) -> str:
    return f"{_amount(use.used)} of {_amount(use.budget):>6}" if use else ""


def _amount(amount: float | None) -> str:
    if amount is None:
        return "-"
    if amount >= 1000:
        return f"{amount:,.0f}"
    return f"{amount:.1f}" if amount >= 10 else f"{amount:.2f}"


def _rate(part: Part) -> str:
    if part.flops_s:
        return f"{figure(part.flops_s / 1e12)} TFLOP/s"
    if not (bytes_s := part.bytes_s):
        return ""
    return f"{figure(bytes_s / 1e12)} TB/s" if bytes_s >= 1e13 else f"{figure(bytes_s / 1e9)} GB/s"


def _size_text(part: Part) -> str:
    if part.sms or not (size_bytes := part.size_bytes):
        return f"{part.sms:,} SMs" if part.sms else ""
    unit, scale = next((unit for unit in (("GiB", 2**30), ("MiB", 2**20)) if size_bytes >= unit[1]), ("KiB", 2**10))
    return f"{figure(size_bytes / scale)} {unit}"


def chip_file_text(design: ChipDesign, suffix: str) -> str:
    """The chip as a file of its own: JSON for that suffix, and otherwise YAML."""
    if suffix.lower() == ".json":
        return json.dumps(design.chip, indent=2) + "\n"
    return yaml_text(design.chip) + "\n"


def _unit(resource: str) -> str:
    return UNITS[resource].replace("2", "²")


def _part_name(name: str) -> str:
    return _PART_NAMES.get(name) or name_of(name)


def design_page(design: ChipDesign) -> Page:
    main = {capitalized(_part_name(name)): design.parts[name] for name in _HEADLINES if name in design.parts}
    figures = [Figure(label, _rate(part), _size_text(part)) for label, part in main.items() if _rate(part)]
    for resource in ("area", "power"):
        total, unit = design.total_of(resource), _unit(resource)
        figures.append(
            Figure(f"{resource.capitalize()} used", f"{figure(total.used)} {unit}", f"of {figure(total.available)}")
        )
    rows = [
        {
            "part": _part_name(name),
            "count": f"{part.count:,}" if part.count else "",
            "count set by": part.count_bound or "",
        }
        | {"voltage": optional_figure(part.voltage_v, "{} V")}
        | {"clock": optional_figure(part.clock_hz and part.clock_hz / 1e9, "{} GHz")}
        | {"size": _size_text(part), "rate": _rate(part), "rate set by": part.rate_bound}
        for name, part in design.parts.items()
        if part.rate_bound
    ]
    bound = defaultdict(list)
    for name, part in design.parts.items():
        if part.rate_bound not in (None, "given"):
            bound[part.rate_bound].append(_part_name(name))
    limits = [sentence(f"{cause} sets the rate of {', '.join(names)}") for cause, names in bound.items()]
    core, hbm = _rate(design.parts["core"]), _rate(Part(bytes_s=design.gpu["memory_gb_s"] * 1e9))
    dies = _dies_text(design).replace("mm2", "mm²").capitalize()
    return Page(
        kind="Chip",
        title=design.name,
        subtitle=f"{dies} at {figure(design.power_w.available)} W",
        verdict=f"These budgets give {core} in 16 bits, and {hbm} of memory bandwidth.",
        figures=figures,
        price=sentence(price) if (price := _price_text(design)) else "",
        trust=_TRUST,
        limit=" ".join(limits) or "Every rate is given.",
        tables=tables_of("Parts", rows),
        assumed=with_named_keys(design.assumed),
        warnings=design.warnings,
    )


def design_plots(design: ChipDesign) -> list[Plot]:
    return [Plot(resource, partial(_budget_chart, design, resource)) for resource in ("power", "area", "edge")]


def _budget_chart(design: ChipDesign, resource: str) -> Chart | None:
    rows = []
    for name, part in design.parts.items():
        if (use := part.use_of(resource)) and use.taken is not None and (use.taken or use.budget):
            text = figure(use.taken) + optional_figure(use.budget, " of {}")
            binds = resource in (part.count_bound, part.rate_bound, part.wires_bound)
            ends = (use.taken, use.budget) if use.budget else None
            rows.append(Bar(_part_name(name), use.taken, text, "this budget binds" if binds else "others", ends))
    total = design.total_of(resource)
    note = f"{figure(total.used)} of {figure(total.available)} used. A thin line runs on to a part's budget."
    colours = {"this budget binds": "blue", "others": "sky"}
    return bar_chart(f"{resource.capitalize()}, {_unit(resource)}", note, rows, colours)


def optimum_page(found: ChipOptimum) -> Page:
    page = design_page(found.best)
    more = f" and {len(found.workloads) - 3} more" if found.workloads[3:] else ""
    gain = [Figure("Gain", times(found.gain), f"in {found.objective}")] if found.gain else []
    return structs.replace(
        page,
        kind="Chip optimisation",
        subtitle=f"{page.subtitle}, for {', '.join(job.name for job in found.workloads[:3])}{more}",
        verdict=f"The best of {found.trials:,} splits {_gain_text(found)}.",
        figures=[*gain, *page.figures],
        tables=tables_of("Jobs", _job_rows(found)) + page.tables,
        assumed=with_named_keys([*found.assumed, *(f"{name}: held" for name in found.held)]),
        warnings=found.warnings,
    )


def optimum_plots(found: ChipOptimum) -> list[Plot]:
    shifts = [Plot(f"{resource}_shift", partial(_shift, found, resource)) for resource in ("power", "area", "edge")]
    return [Plot("gains", lambda: _gains(found)), *shifts, *design_plots(found.best)]


def _gains(found: ChipOptimum) -> Chart | None:
    rows = [Bar(job.name, gain := job.start / job.best, times(gain)) for job in found.workloads if job.start]
    note = f"Each job's {found.objective} at the start, over that on the best chip."
    return bar_chart("Gain by job", note, rows, start=1, limit=(1, "the start")) if len(rows) > 1 else None


def _shift(found: ChipOptimum, resource: str) -> Chart | None:
    rows = []
    for name, part in found.best.parts.items():
        before, after = found.start.parts[name].use_of(resource), part.use_of(resource)
        if before and after and before.budget and after.budget and figure(before.budget) != figure(after.budget):
            text, change = f"{figure(before.budget)} → {figure(after.budget)}", after.budget - before.budget
            rows.append(Bar(_part_name(name), change, text, "more" if change >= 0 else "less"))
    note, colours = f"The budgets that change, in {_unit(resource)}.", {"more": "blue", "less": "amber"}
    return bar_chart(f"Where the {resource} moves", note, rows, colours, limit=(0, "the start"))

"""The page and charts of a search for serving fleets."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

from msgspec import structs, to_builtins

from flopcast.report.figures import MEASURES, is_rival, ranged_figure, ranks
from flopcast.report.fleet import (
    LOSSY,
    copies_text,
    elastic_text,
    formats_cell,
    has_format_choice,
    hour_rows,
    margin_text,
    pools_saving_text,
    rental_text,
    router_text,
)
from flopcast.report.serving_page import fleet_name, frontier_chart, in_its_unit, prices_of, serving_page, serving_plots
from flopcast.report.text import counted, duration, figure, with_warnings_of
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot, Spec
from flopcast.report.visual.page import FIXES, Page, Table, capitalized, dollars, price_text, tables_of, with_fixes
from flopcast.report.visual.plane import Dot, Plane, linear
from flopcast.report.visual.theme import SERIES
from flopcast.results.likely import is_too_close, likely_range
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.cheapest import FleetResult
from flopcast.workloads.serving.search.hourly import Hourly

_LIMITS = {"serve.max_ttft_s": "the first token", "serve.max_tpot_s": "each later token"}
_FLEET_COLOURS = {"fixed": "grey", "elastic": "blue"}


def fleet_page(found: FleetResult) -> Page:
    page = serving_page(found.closest or found.plans[0], has_load=not found.frontier)
    page = structs.replace(page, kind="Serving fleet search")
    if found.unmet:
        verdict = found.warnings[0]
        if name := _LIMITS.get(found.unmet.field):
            limit, best = duration(found.unmet.limit), duration(found.unmet.best)
            verdict = f"No deployment meets the limit of {limit} on {name}: the closest takes {best}."
        verdict = " ".join([verdict, "Its figures follow.", *found.warnings[1:]])
        return structs.replace(page, verdict=verdict, is_bad=True)
    page = structs.replace(page, warnings=[*found.warnings, *page.warnings])
    if found.closest:
        lacking = figure(found.closest.shortfall_gib or 0)
        verdict = f"None of {found.layouts:,} layouts fits in memory. In the closest, each GPU lacks {lacking} GiB."
        fixes = found.fixes or []
        warnings = with_warnings_of(page.warnings, {f"Change {rank}": fix for rank, fix in enumerate(fixes, 1)})
        page = structs.replace(page, verdict=verdict, warnings=warnings)
        return with_fixes(page, fixes, _fleets_table(FIXES, fixes)) if fixes else page
    frontier = [
        {
            "replicas": fleet_name(point.plan),
            "GPU": point.gpu_name,
            "in flight": f"{point.concurrency:,}",
            "tokens/s a user": figure(point.tokens_per_s_per_user),
            "tokens/s a GPU": figure(point.tokens_per_s_per_gpu),
            "a million tokens": dollars(usd) if (usd := point.usd_per_million_tokens) else "",
        }
        for point in found.frontier or ()
    ]
    plain = found.to_dict()
    fleets = _fleets_table("The cheapest fleets", found.plans, f"Of {counted(found.layouts, 'layout')}.")
    price = price_text({gpu: usd for plan in found.plans for gpu, usd in prices_of(plan).items()})
    remarks = margin_text(plain, "no spare capacity"), router_text(plain), page.limit
    hours = (
        tables_of("An elastic fleet, by the hour", hour_rows(plain), elastic_text(plain["hourly"]))
        if found.hourly
        else []
    )
    verdict = f"{page.verdict} {elastic_text(plain['hourly'])}" if found.hourly else page.verdict
    if found.frontier:
        verdict += f" It is cheapest with {plain['plans'][0]['job']['serve']['concurrency']:,} in flight."
    if found.pools:
        verdict += f" {pools_saving_text(plain)}"
        fleets += _fleets_table("With separate pools for prefill and decode", [found.pools])
    return structs.replace(
        page,
        verdict=verdict,
        price=f"{price} Rent {rental}" if (rental := rental_text(plain)) else price,
        trust=" ".join(filter(None, [page.trust, _rivals_text(found.plans)])),
        limit=" ".join(filter(None, remarks)),
        tables=fleets + hours + tables_of("The frontier", frontier),
        assumed=[*page.assumed, *(found.hourly.assumed if found.hourly else ())],
    )


def _rivals_text(plans: Sequence[ServingPrediction]) -> str:
    """Fleets of the winner's GPU share its error, so only those of another are rivals."""
    best = plans[0]
    rivals = {plan.gpu_name for plan in plans if is_too_close(plan, best, "usd_per_million_tokens")} - {best.gpu_name}
    return f"The cost is too close to call against {', '.join(sorted(rivals))}." if rivals else ""


def _cost_key(plans: Sequence[ServingPrediction]) -> str:
    return "usd_per_million_tokens" if all(plan.usd_per_million_tokens for plan in plans) else "tokens_per_s_per_gpu"


def _fleets_table(title: str, plans: Sequence[ServingPrediction], note: str = "") -> list[Table]:
    plain, key = [plan.to_dict() for plan in plans], _cost_key(plans)
    marks, marks_key = ranks(plans, key)
    rows = [
        {
            "#": mark,
            "change": plan.change or "",
            "replicas": fleet_name(plan.job.plan) + copies_text(own),
            "GPU": plan.gpu_name,
            "weights/KV cache": formats_cell(own) if has_format_choice(plain) else "",
            "GPUs": f"{plan.gpus:,}",
            in_its_unit(MEASURES[key].name, plan): ranged_figure(plan, key),
            "an hour": dollars(plan.usd_per_hour) if plan.usd_per_hour else "",
            "TTFT": duration(plan.ttft_s or 0),
            "TTFT p99": duration(plan.ttft_p99_s or 0),
            "TPOT": duration(plan.tpot_s) if plan.tpot_s else "",
            "TPOT p99": duration(plan.tpot_p99_s) if plan.tpot_p99_s else "",
        }
        for mark, plan, own in zip(marks, plans, plain, strict=True)
    ]
    lossy = LOSSY if any(plan.changes_outputs for plan in plans) else ""
    return tables_of(title, rows, f"{note} {marks_key} {lossy}".strip())


def fleet_plots(found: FleetResult) -> list[Plot]:
    fleets = Plot("fleets", lambda: _fleets(found.plans)) if len(found.plans) > 1 else None
    frontier = Plot("frontier", lambda: _frontier(found)) if found.frontier else None
    plots = serving_plots(found.closest or found.plans[0], fleets, frontier)
    if not (hourly := found.hourly):
        return plots
    by_hour = (
        Plot("gpus_by_hour", lambda: _gpus_by_hour(hourly)),
        Plot("attainment_by_hour", lambda: _attainment(hourly)),
    )
    return [*plots[:2], *by_hour, *plots[2:]]


def _by_hour(title: str, series: Mapping[str, Sequence[float | None]], unit: str) -> Spec:
    """Each value as a level line across its hour."""
    dots = [
        Dot(hour + end, value, f"hour {hour}, {name}: {figure(value)}{unit}", name, size=20)
        for name, values in series.items()
        for hour, value in enumerate(values)
        if value is not None
        for end in (0, 1)
    ]
    plane = Plane(linear("hour", (dot.x for dot in dots)), linear(title, (dot.y for dot in dots)), _FLEET_COLOURS)
    plane.line(dots)
    plane.dots([dot._replace(x=dot.x + 0.5) for dot in dots[::2]])
    return plane.spec()


def _gpus_by_hour(hourly: Hourly) -> Chart:
    gpus = [hour.gpus for hour in hourly.hours]
    spec = _by_hour("GPUs", {"fixed": [hourly.fixed_gpus] * len(gpus), "elastic": gpus}, " GPUs")
    return Chart("GPUs by the hour", elastic_text(to_builtins(hourly)), spec)


def _attainment(hourly: Hourly) -> Chart | None:
    shares = {
        "fixed": [hour.fixed_attainment for hour in hourly.hours],
        "elastic": [hour.attainment for hour in hourly.hours],
    }
    if all(each is None for each in shares["fixed"]):
        return None
    percents = {name: [each and 100 * each for each in own] for name, own in shares.items()}
    note = "The share of each hour's requests that meet every limit."
    return Chart("Attainment by the hour", note, _by_hour("% of the requests", percents, " %"))


def _series_colours(groups: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(groups), cycle(SERIES)))


def _fleets(plans: Sequence[ServingPrediction]) -> Chart | None:
    key, is_mixed = _cost_key(plans), len({plan.gpu_name for plan in plans}) > 1
    rows, has_formats = [], has_format_choice([plan.to_dict() for plan in plans])
    for plan in plans:
        value = getattr(plan, key)
        text = f"{MEASURES[key].text_of(value)} · {counted(plan.gpus, 'GPU')}"
        place = "cheapest" if plan is plans[0] else "too close to call" if is_rival(plan, plans[0], key) else "others"
        name = fleet_name(plan.job.plan) + (f" in {formats_cell(plan.to_dict())}" if has_formats else "")
        rows.append(Bar(name, value, text, plan.gpu_name if is_mixed else place, likely_range(plan, key)))
    places = {"cheapest": "blue", "too close to call": "teal", "others": "sky"}
    measure = capitalized(in_its_unit(MEASURES[key].name, plans[0]))
    note = f"{measure}, by replicas and their split. The thin line is the likely range."
    return bar_chart("The cheapest fleets", note, rows, _series_colours(r.group for r in rows) if is_mixed else places)


def _frontier(found: FleetResult) -> Chart:
    points, dots = found.frontier or [], []
    is_mixed = len({point.gpu_name for point in points}) > 1
    for each in points:
        name = (f"{each.gpu_name} " if is_mixed else "") + fleet_name(each.plan).removeprefix("1 × ")
        tip = f"{name}, {each.concurrency:,} in flight: {figure(each.tokens_per_s_per_user)} tokens/s a user, "
        tip += f"{figure(each.tokens_per_s_per_gpu)} a GPU"
        tip += f", {dollars(usd)} a million" if (usd := each.usd_per_million_tokens) else ""
        dots.append(Dot(each.tokens_per_s_per_user, each.tokens_per_s_per_gpu, tip, name, f"{each.concurrency:,}", 80))
    note = "No other deployment is both faster and cheaper. Labels are requests in flight."
    return frontier_chart(note, dots, [each.gpu_name for each in points], _series_colours(dot.group for dot in dots))

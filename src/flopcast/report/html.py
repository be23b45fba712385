"""A result as charts, one HTML file or a notebook's cell. Charts are finished SVG, so no page has any script."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

import flopcast
from flopcast.base.errors import InputError, unknown
from flopcast.base.extras import optional
from flopcast.io.files import check_writable, write_whole
from flopcast.report.assumed import key_assumptions
from flopcast.report.kinds import page_of, plots_of
from flopcast.report.launch import improvement_verdict
from flopcast.report.plain_words import plain
from flopcast.report.text import printable
from flopcast.report.visual.chart import HALF_PX, PHONE_PX, PICTURES, WIDE_PX, Chart, Spec, built, save_picture, svg_of
from flopcast.report.visual.page import Page
from flopcast.report.visual.theme import theme_css

_TEMPLATES = Path(__file__).with_name("templates")
_OTHER_FORMATS = (".pdf", ".jpg", ".jpeg", ".json", ".csv", ".md", ".yaml", ".yml", ".toml", ".pftrace")
_NOTEBOOK_CHARTS, _NOTEBOOK_PX = 2, 680
_MOST_TWICE_CHARS = 100_000  # a larger chart is not drawn again for phones, which scroll it
_UNUSED = re.compile(r' (?:role|aria-roledescription|class|pointer-events|xmlns(?::xlink)?)="[^"]*"')


def write_report(result: object, path: str | PathLike[str]) -> None:
    """Write a self-contained HTML page, or only its charts if the path ends in .svg or .png. Needs the `report` extra.

    `result` is what any flopcast function returned, or a list of forecasts.
    """
    target = check_report_path(path, "path")
    if target.suffix.lower() in PICTURES:
        save_picture(built(plots_of(result))[0].values(), target)
    else:
        write_whole(target, report_html(result))


def check_report_path(path: str | PathLike[str], field: str) -> Path:
    """Refuse a bad path or a missing extra before the work that the report shows, which may be long."""
    target = check_writable(path)
    if target.suffix.lower() in _OTHER_FORMATS:
        way_out = "end its name in .html, which a browser can print to PDF, or in .svg or .png"
        raise InputError(f"{field}: a report is no {target.suffix} file; {way_out}.")
    optional("jinja2"), optional("vl_convert")
    return target


def report_html(result: object) -> str:
    page = _page(result)
    job = None if page.job is None else msgspec.json.format(msgspec.json.encode(page.job)).decode(errors="replace")
    drawn, refused = built(plots_of(result))
    return _rendered("report.html", drawn, refused=refused, page=page, job=job, version=flopcast.__version__)


def notebook_html(result: object) -> str | None:
    """The answer and the first quick charts. None, for which a notebook shows plain text, without the extra."""
    try:
        quick, _ = built(plot for plot in plots_of(result) if not plot.is_slow)
        first = dict(list(quick.items())[:_NOTEBOOK_CHARTS])
        return _rendered("cell.html", first, page=_page(result))
    except InputError:
        return None


def _page(result: object) -> Page:
    """A search from a launch file also says how its winner compares with the file's own plan."""
    page = page_of(result)
    if not (gain := hasattr(result, "present") and improvement_verdict(result)):
        return page
    return msgspec.structs.replace(page, verdict=f"{page.verdict} {gain}")


def _rendered(template: str, drawn: Mapping[str, Chart], **values: Any) -> str:
    is_report, widths = template == "report.html", {name: chart.spec["width"] for name, chart in drawn.items()}
    if len(halves := [name for name, width in widths.items() if width == HALF_PX]) % 2:
        widths[halves[-1]] = WIDE_PX  # it has no neighbour
    figures = []
    for name, chart in drawn.items():
        svg = _inline_svg(chart.spec | {"width": widths[name] if is_report else min(widths[name], _NOTEBOOK_PX)})
        figures.append((name, chart, widths[name] > HALF_PX, svg, _phone_svg(chart, len(svg)) if is_report else ""))
    scope = ":root" if is_report else ".flopcast"
    css = theme_css(scope) + (_TEMPLATES / "report.css").read_text("utf-8")
    html: str = _environment().get_template(template).render(charts=figures, css=css, **values)
    return html


def _phone_svg(chart: Chart, desk_chars: int) -> str:
    """Drawn anew, since a picture that is scaled down has text too small to read. Empty if it needs its full width."""
    if chart.phone_spec:
        return _inline_svg(chart.phone_spec)
    is_small = chart.spec["width"] == HALF_PX and desk_chars <= _MOST_TWICE_CHARS
    return _inline_svg(chart.spec | {"width": PHONE_PX}) if is_small else ""


@cache
def _environment() -> Any:
    jinja = optional("jinja2")
    environment = jinja.Environment(
        loader=jinja.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["plain"] = plain
    environment.globals["key_assumptions"] = key_assumptions
    return environment


def _inline_svg(spec: Spec) -> str:
    """Each mark's description becomes its tooltip, which browsers show and read out without a script."""
    svg = re.sub(r"<[^>]+>", lambda tag: _UNUSED.sub("", tag[0]), svg_of(spec))
    return re.sub(r'<path aria-label="([^"]*)"([^>]*)/>', r"<path\2><title>\1</title></path>", svg)


class _Charts(dict[str, Chart]):
    def _repr_html_(self) -> str | None:
        try:
            return _rendered("cell.html", self, page=None)
        except InputError:  # without the extra, a notebook shows plain text
            return None


def charts(result: object, *, only: str | Iterable[str] | None = None, quick: bool = False) -> dict[str, Chart]:
    """The charts that the result's report shows, by name and in its order. Building them needs no extra.

    `only` names those to build. `quick` leaves out those that take further forecasts or a simulation.
    A chart with nothing to draw is left out, as is one that cannot be drawn; the report says why.
    """
    plots = plots_of(result)
    if only is not None:
        wanted, known = [only] if isinstance(only, str) else list(only), [plot.name for plot in plots]
        if missing := [name for name in wanted if name not in known]:
            raise unknown("only", "chart", missing[0], known)
        plots = [plot for plot in plots if plot.name in wanted]
    return _Charts(built(plot for plot in plots if not (quick and plot.is_slow))[0])

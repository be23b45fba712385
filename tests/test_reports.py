"""--report and --timeline, and the reports in a real browser."""

import csv
import json
import pickle
import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import pytest
from browser import browser, tab  # noqa: F401
from click.testing import CliRunner

import flopcast
from flopcast.cli.commands import flopcast as command

pytest.importorskip("vl_convert")
pytest.importorskip("jinja2")

ROOT = Path(__file__).parents[1]
MARKUP = '"><img src=x onerror=alert(1)></svg><b id=z>&amp;{{7*7}}'
JOB = "llama-3.2-1b --gpu h100 --seq-len 2k --global-batch 8 --tokens 1B --price 2"
JOB += " --tp 1 --cp 1 --zero 1 --recompute none"
GEMM = {"system": {"gpu": "h100"}, "kernel": {"op": "gemm", "m": 512, "k": 512, "n": 512}}


def run(line, *more):
    return CliRunner().invoke(command, [*shlex.split(line), *map(str, more)], catch_exceptions=False)


def chart_names(path):
    return set(re.findall(r'data-chart="([^"]+)"', path.read_text()))


@pytest.fixture(autouse=True)
def in_root(monkeypatch):
    monkeypatch.chdir(ROOT)


SERVE = "serve llama-3.2-1b --gpu h100 --tp 1 --pp 1 --input-len 128 --output-len 8 --rate 50 --requests 40 --price 2"
# A command for each kind of report, and charts that it must have.
REPORTS = {
    f"train {JOB} --gpus 4 --pp 2 --top 2": "step_time memory_by_stage memory_over_step schedule layouts trade_off "
    "scaling roofline",
    SERVE: "frontier ttft_against_load kv_use",
    "serve llama-3.1-70b --gpu h100 --gpus 1 --input-len 128 --output-len 8 --concurrency 1 --tp 1": "memory",
    "rl llama-3.2-1b --gpu h100 --gpus 2 --rollouts 16 --prompt-len 64 --response-len 64 --price 2": "schedule",
    "gemm 1k 1k 1k --recipe fp8-rowwise": "recipes speedup_fp8-rowwise roofline",
    "gemm 1k..2k 1k..2k 1k --recipe fp8-rowwise": "speedup_fp8-rowwise",
    "run examples/kernels.yaml": "time_s",
    f"scaling {JOB} --pp 1 --counts 1,2": "scaling efficiency cost",
    f"fewest-gpus {JOB} --pp 1": "tried step_time",
    "whatif examples/zero-bubble.yaml --software megatron --schedule 1f1b --zero 1 --changes compute": "changes",
    "whatif examples/chips/serve.yaml --gpu h100 --compare h100=2,h200=3 --workers 1": "usd_per_million_tokens",
    "chip examples/chips/h100.yaml": "power area edge",
    "chip examples/chips/h100.yaml --optimize examples/lstm.yaml --trials 4": "power",
    "validate --case megatron-bridge/deepseek-v3-gb200": "step_breakdown_s",
    "calibrate examples/zero-bubble.yaml --step-time 1.3": "errors moves",
    "diagnose examples/llama-70b.yaml examples/llama-70b.log": "step_time",
    "sweep examples/lstm.yaml --vary kernel.batch=512,1k --vary kernel.seq_len=10,20 --workers 1": "heat_map",
    "model llama-3.2-1b": "flops",
}
RAW = re.compile(r"\S*[a-z]_[a-z]\S*|(?<!\w)--[a-z]\S*|\b(?:system|train|serve|plan|kernel|rl)\.[a-z]\S*")
# What a browser has laid out. A text's size is that on the screen, after any scaling of its chart.
LAID_OUT = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)].filter((each) => each.checkVisibility());
    const isCut = (text) => {
        const own = text.getBoundingClientRect(), whole = text.ownerSVGElement.getBoundingClientRect();
        return ["left", "top"].some((side) => own[side] < whole[side] - 2)
            || ["right", "bottom"].some((side) => own[side] > whole[side] + 2);
    };
    const size = (text) => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a;
    return {
        first_screen: all("h1, .verdict, #price, #trust")
            .filter((each) => each.getBoundingClientRect().bottom <= innerHeight)
            .map((each) => each.id || each.className || "title"),
        scrolling: all("html, .chart, .scroll").filter((each) => each.scrollWidth > each.clientWidth + 1).length,
        undrawn: all("figure").length - all("svg").length,
        cut: all("svg text").filter(isCut).map((text) => text.textContent),
        least_px: Math.min(...all("svg text").map(size)),
        words: all("header, #answer, .cards").map((each) => each.innerText).join("\\n"),
    };
}"""


@pytest.fixture(scope="module", params=REPORTS, ids=lambda line: " ".join(line.split()[:2]))
def report(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "out.html"
    with chdir(ROOT):
        done = run(request.param, "--report", path)
    assert done.exit_code == 0 and done.stdout
    return request.param, path


def test_each_command_writes_its_charts(report):
    line, path = report
    assert set(REPORTS[line].split()) <= chart_names(path)


@pytest.mark.slow
def test_whoever_pays_can_read_each_report_on_a_phone_at_a_desk_and_on_paper(report, tab):  # noqa: F811
    _, path = report
    page = tab(path)
    for media, width, height in (("screen", 390, 760), ("screen", 1280, 760), ("print", 704, 1030)):  # A4
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(media=media)
        seen = page.evaluate(LAID_OUT)
        assert (seen["scrolling"], seen["undrawn"], seen["cut"], RAW.findall(seen["words"])) == (0, 0, [], [])
        assert media == "print" or seen["least_px"] >= 10
        needed = {"title", "verdict", *(["price"] if "$" in page.inner_text(".verdict") else [])}
        assert needed | (set() if page.locator(".bad").count() else {"trust"}) <= set(seen["first_screen"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list --report {0}/a.html", "--report: `list` has nothing to chart"),
        ("gemm 1 1 1 --timeline {0}/a.pftrace", "--timeline: `gemm` simulates no single deployment"),
        ("run examples/kernels.yaml --timeline {0}/a.pftrace --report {0}/a.html", "--timeline: shows one job"),
        ("gemm 1 1 1 --report {0}/a.pdf", "a report is no .pdf file"),
        ("gemm 1 1 1 --report {0}/no/a.html", "there is no folder"),
        ("gemm 1 1 1 --report -", "cannot go to standard output"),
        ("gemm 1 1 1 --report {0}/a.svg -o {0}/a.svg", "the same file"),
    ],
)
def test_a_flag_that_makes_no_sense_is_refused(tmp_path, line, message):
    done = run(line.format(tmp_path))
    assert (done.exit_code, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr


def test_without_the_extra_a_report_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    assert "pip install '.[report]'" in run("gemm 1 1 1 --report", tmp_path / "a.html").stderr
    result = flopcast.predict(GEMM)
    assert flopcast.charts(result) and result._repr_html_() is None


def test_a_timeline_and_a_report_leave_the_output_as_it_was(tmp_path):
    pytest.importorskip("perfetto")
    line = "run examples/zero-bubble.yaml --format json"
    assert run(line, "--timeline", tmp_path / "a.pftrace", "--report", tmp_path / "a.svg").stdout == run(line).stdout
    assert b"stage 3" in (tmp_path / "a.pftrace").read_bytes()
    assert "Pipeline schedule" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()


def test_a_job_that_does_not_fit_is_still_answered_without_its_timeline(tmp_path):
    line = "serve llama-3.1-70b --gpu h100 --input-len 128 --output-len 8 --concurrency 1 --tp 1 --timeline"
    done = run(line, tmp_path / "a.pftrace")
    assert (done.exit_code, list(tmp_path.iterdir())) == (0, [])
    assert "DOES NOT FIT" in done.stdout and "No timeline is written" in done.stderr


def test_a_trace_has_its_roofline_and_its_table(tmp_path):
    torch = pytest.importorskip("torch")
    layer, rows = torch.nn.Linear(1024, 1024, bias=False, device="meta"), torch.empty(1024, 1024, device="meta")
    flopcast.write_report(flopcast.trace_torch(layer, rows).predict(gpu="h100"), tmp_path / "a.html")
    assert "roofline" in chart_names(tmp_path / "a.html")
    assert ">2.15</td>" in (tmp_path / "a.html").read_text()  # GFLOP: twice 1,024 cubed


def test_a_chart_that_cannot_be_drawn_is_named_with_the_reason(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text((ROOT / "examples/serve-trace.csv").read_text())
    result = flopcast.predict({"model": "llama-3.2-1b", "system": {"gpu": "h100"}, "serve": {"trace": str(trace)}})
    trace.unlink()
    flopcast.write_report(result, tmp_path / "a.html")
    assert "kv_use" in chart_names(tmp_path / "a.html")  # the result has kept the requests
    flopcast.write_report(pickle.loads(pickle.dumps(result)), tmp_path / "a.html")
    assert "ttft" in chart_names(tmp_path / "a.html")
    assert re.search("“kv_use” is not drawn.*trace.csv", (tmp_path / "a.html").read_text())


def test_a_search_from_a_launch_file_is_set_beside_the_files_own_plan():
    given = {"system.gpu": "h100", "system.gpus": 8}
    found = flopcast.improve_launch(
        (ROOT / "examples/launch/qlora.yml").read_text(), given, folder=ROOT / "examples/launch"
    )
    assert f"The best plan is {found.speedup:.2f}x as fast as yours" in found._repr_html_()


def test_pictures_are_light_or_dark(tmp_path):
    named = flopcast.predict(GEMM | {"system": {"gpu": {"base": "h100", "name": "a<b"}}})
    chart = flopcast.charts([named, named], only="time_s")["time_s"]
    light, dark = (ElementTree.fromstring(chart.to_svg(dark=each)) for each in (False, True))
    assert "1. GEMM on a<b" in light.itertext()
    assert int(dark[0].get("fill")[1:3], 16) < 0x40 < 0xF0 < int(light[0].get("fill")[1:3], 16)
    chart.save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A forecast whose model and GPU are named in markup, with its report."""
    folder = tmp_path_factory.mktemp("report")
    job = {
        "model": {"_name_or_path": MARKUP, "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 4096},
        "system": {"gpu": {"base": "h100", "name": MARKUP}, "gpus": 4},
        "train": {"seq_len": 2048, "global_batch": 8},
        "plan": {"pp": 2},
    }
    result = flopcast.predict(job)
    flopcast.write_report(result, folder / "one.html")
    return result, folder


def test_a_report_leads_with_the_answer_and_follows_the_theme(tab, marked_up):  # noqa: F811
    result, folder = marked_up
    page = tab(folder / "one.html", color_scheme="light")
    tops = [page.locator(each).first.bounding_box()["y"] for each in (".verdict", "#limit", "#assumed", "figure")]
    assert tops == sorted(tops)
    said_s = [float(each) / 1e3 for each in re.findall(r"([\d.]+) ms", page.inner_text(".verdict"))]
    assert said_s == pytest.approx([result.step_time_s, *result.step_time_range_s], rel=0.005)
    assert flopcast.predict(json.loads(page.text_content("pre"))).step_time_s == result.step_time_s

    def is_dark():
        fill = page.locator("svg > rect").first.evaluate("element => getComputedStyle(element).fill")
        return int(re.search(r"\d+", fill)[0]) < 64

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.emulate_media(media="print")
    assert not is_dark()


def test_markup_in_a_name_stays_text(tab, marked_up):  # noqa: F811
    result, folder = marked_up
    flopcast.write_report([result, result], folder / "two.html")
    # A notebook has no policy that would block what got through.
    (folder / "cell.html").write_text(f'<meta charset="utf-8">{result._repr_html_()}', encoding="utf-8")
    for name, place in (("one", "h1"), ("two", "svg path title"), ("cell", "h1")):
        page = tab(folder / f"{name}.html")
        assert MARKUP in page.locator(place).first.text_content()
        assert page.locator("img, script, #z").count() == 0 and page.locator("svg").count() > 1


def test_in_a_notebook_the_charts_keep_their_size_and_the_table_is_whole(tab, tmp_path):  # noqa: F811
    found = flopcast.search(
        {"model": "gpt2", "system": {"gpu": "h100", "gpus": 2}, "train": {"seq_len": 1024, "global_batch": 8}}
    )
    (tmp_path / "cell.html").write_text(
        f'<meta charset="utf-8"><div style="width: 760px">{found._repr_html_()}', "utf-8"
    )
    seen = tab(tmp_path / "cell.html").evaluate(LAID_OUT)
    assert (seen["scrolling"], seen["cut"]) == (0, []) and seen["least_px"] >= 10


def test_the_ending_of_the_output_chooses_its_format_unless_one_is_given(tmp_path):
    job = tmp_path / "job.yaml"  # of its two kernels, only the product has a tiling
    job.write_text("{system: {gpu: h100}, kernel: {op: gemm, m: 64, k: 64, n: 64, after: layer_norm}}")
    for name, flags in (("a.CSV", ""), ("a.jsonl", ""), ("a.txt", ""), ("b.json", "--format table")):
        assert run(f"run {job} {flags} -o {tmp_path / name}").exit_code == 0
    (row,) = csv.DictReader((tmp_path / "a.CSV").read_text().splitlines())
    product, _ = json.loads((tmp_path / "a.jsonl").read_text())["kernels"]
    assert row["kernels.tiling.rows"] == f"{product['tiling']['rows']} | "
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "b.json").read_text() == run(f"run {job}").stdout
    assert "Pareto" in run(f"sweep {job} --vary kernel.m=8,16 --workers 1 -o {tmp_path / 'rows.csv'}").stdout

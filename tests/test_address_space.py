"""Reports and the page under `ulimit -v`, as login nodes set it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from web_server import Server

EXAMPLE = str(Path(__file__).parents[1] / "examples/llama-70b.yaml")
FLOPCAST = [sys.executable, "-m", "flopcast"]
LIMITED = ["sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh", *FLOPCAST]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
pytest.importorskip("vl_convert")
pytest.importorskip("quickjs")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.slow
def test_a_report_has_the_same_marks_and_a_picture_is_drawn(tmp_path):
    for command, name in ((LIMITED, "limited.html"), (LIMITED, "limited.png"), (FLOPCAST, "free.html")):
        done = subprocess.run([*command, "run", EXAMPLE, "--report", tmp_path / name], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    limited, free = (
        re.findall(r"<svg|<title>[^<]*", (tmp_path / name).read_text("utf-8")) for name in ("limited.html", "free.html")
    )
    assert limited == free
    assert limited.count("<svg") >= 6
    assert (tmp_path / "limited.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_is_served_with_its_charts_and_answers():
    pytest.importorskip("starlette")
    job = {"model": "llama-3.2-1b", "system": {"gpu": "h100"}, "train": {"seq_len": 2048, "global_batch": 8}}
    words = [*LIMITED, "web", "--port", "0", "--no-open"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            assert b"window.vegaEmbed=" in server.raw("/page/charts.js")[2]
            status, found = server.ask("/api/search", {"job": job | {"system": {"gpu": "h100", "gpus": 2}}})
            assert status == 200
            assert found["plans"][0]["fits"]
        finally:
            process.terminate()

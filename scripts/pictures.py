"""Retake the pictures in docs/images. It needs the `web` extra, Playwright, and `chromium` on the PATH.

python scripts/pictures.py
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from playwright.sync_api import Browser, sync_playwright

IMAGES = Path(__file__).parents[1] / "docs/images"
FLOPCAST = [sys.executable, "-m", "flopcast"]
MODEL = "llama-3.1-70b"
TRAIN = {"gpu": "h100-sxm", "gpus": 512, "seq-len": "8k", "batch-tokens": "4M", "tokens": "15T", "price": 2.5}
SERVE = {"gpu": "h200", "input-len": "2k", "output-len": 256, "rate": 50, "ttft": "1s", "tpot": "30ms", "price": 3.5}
WIDTH, BORDER = 1040, 12


def report_picture(browser: Browser, name: str, arguments: list[str], first: str, last: str, *, dark: bool) -> None:
    """The part of a command's report from the top of one element to the bottom of another."""
    with TemporaryDirectory() as folder:
        report = Path(folder) / "report.html"
        subprocess.run([*FLOPCAST, *arguments, "--report", report], check=True, stdout=subprocess.DEVNULL)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, color_scheme="dark" if dark else "light")
        page.goto(report.as_uri())
        top = page.eval_on_selector(first, "element => element.getBoundingClientRect().top") - BORDER
        bottom = page.eval_on_selector(last, "element => element.getBoundingClientRect().bottom") + BORDER
        page.screenshot(
            path=IMAGES / name, full_page=True, clip={"x": 0, "y": top, "width": WIDTH, "height": bottom - top}
        )


def web_picture(browser: Browser) -> None:
    with subprocess.Popen([*FLOPCAST, "web", "--port", "0", "--no-open"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            page = browser.new_page(viewport={"width": 1440, "height": 940}, reduced_motion="reduce")
            page.goto(f"{server.stdout.readline().strip()}#{urlencode({'view': 'train', 'model': MODEL} | TRAIN)}")
            page.wait_for_selector("main[aria-busy=false] svg .mark-rect", timeout=120_000)
            page.screenshot(path=IMAGES / "web.png")
        finally:
            server.terminate()


if __name__ == "__main__":
    train, serve = ([MODEL, *(f"--{flag}={value}" for flag, value in flags.items())] for flags in (TRAIN, SERVE))
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--disable-background-networking", "--disable-component-update"],
        )
        report_picture(chromium, "report-training.png", ["train", *train], "header", ".table", dark=False)
        report_picture(
            chromium, "report-serving.png", ["serve", *serve], ".cards", "[data-chart=tpot_against_load]", dark=True
        )
        web_picture(chromium)

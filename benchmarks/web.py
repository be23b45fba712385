"""Measure how soon the page follows its form, and whether twenty clients at once all get answers.

python benchmarks/web.py

Needs Playwright, and chromium on PATH. Exits 1 if a target is missed.
"""

import json
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from harness import FLOPCAST, Figure, report
from playwright.sync_api import sync_playwright

CLIENTS = 20
# Each changes the opening job, Llama 3.1 70B on 512 GPUs, to one that neither the page nor the server has seen.
CHOSEN = [("gpu", "h200-sxm"), ("precision", "fp8-tensorwise"), ("gpu", "b200"), ("precision", ""), ("gpu", "h800-sxm")]
TYPED = [("seq-len", "4k"), ("batch-tokens", "8M"), ("seq-len", "16k"), ("price", "3"), ("tokens", "2T")]
# From the input event until the figures and every chart on the screen are those of the new job, and painted.
UPDATE = """async ([name, value]) => {
  const control = document.querySelector(`#form [name=${name}]:enabled`), started = performance.now();
  control.value = value;
  control.dispatchEvent(new Event("input", {bubbles: true}));
  const isLate = (chart) => chart.getBoundingClientRect().top < innerHeight;
  do await new Promise(requestAnimationFrame);
  while (document.querySelector("[aria-busy=true]") || [...document.querySelectorAll(".chart.stale")].some(isLate));
  await new Promise(requestAnimationFrame);
  if (!document.getElementById("problem").hidden) throw Error(document.getElementById("problem").textContent);
  return (performance.now() - started) / 1000;
}"""


def update_times_s(url: str) -> list[list[float]]:
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(url)
        page.wait_for_selector(".chart svg", timeout=120_000)

        def timed(change: tuple[str, str]) -> float:
            page.wait_for_timeout(1500)  # a user reads the answer
            return page.evaluate(UPDATE, change)

        return [list(map(timed, changes)) for changes in (CHOSEN, TYPED)]


def client(url: str, number: int) -> tuple[bool, float]:
    train = {"seq_len": 8192, "global_batch": 512 + 64 * number}
    job = {"model": "llama-3.1-70b", "system": {"gpu": "h100", "gpus": 512}, "train": train}
    request = Request(f"{url}api/search", json.dumps({"job": job}).encode(), {"Content-Type": "application/json"})
    started_s = time.perf_counter()
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            is_answered = json.load(response)["plans"][0]["job"]["train"]["global_batch"] == train["global_batch"]
    except HTTPError:
        is_answered = False
    return is_answered, time.perf_counter() - started_s


def main() -> int:
    with subprocess.Popen(
        [*FLOPCAST, "web", "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        try:
            url = server.stdout.readline().decode().strip()
            chosen_s, typed_s = update_times_s(url)
            with ThreadPoolExecutor(CLIENTS) as threads:
                answered, waits_s = zip(*threads.map(client, [url] * CLIENTS, range(CLIENTS)), strict=True)
        finally:
            server.send_signal(signal.SIGINT)
    return report(
        [
            Figure(
                "page, Llama 70B on 512 GPUs: update after a choice, median, s", statistics.median(chosen_s), under=1
            ),
            Figure("the same after the last key of a typed value, s", statistics.median(typed_s), under=1),
            Figure("slowest of them all, s", max(chosen_s + typed_s)),
            Figure(f"of {CLIENTS} clients that search at once, answered", sum(answered), at_least=CLIENTS),
            Figure("their longest wait, s", max(waits_s)),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())

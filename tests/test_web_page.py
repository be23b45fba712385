"""The page, in real Chromium. Each test also fails on a console error or an outside request: see browser.py."""

import gzip
import itertools
import json
import re
import shlex
from pathlib import Path
from urllib.parse import urlencode

import pytest
from browser import browser, new_tab  # noqa: F401
from click.testing import CliRunner
from web_server import running

import flopcast
from flopcast.cli.commands import flopcast as command_line
from flopcast.io.files import parse_mapping
from flopcast.report.text import figure

TRAINING = {"view": "train", "model": "llama-3.2-1b", "gpu": "h100-sxm", "gpus": 2, "seq-len": "2k", "global-batch": 8}
JOB = {"model": "llama-3.2-1b", "system": {"gpu": "h100-sxm", "gpus": 2}, "train": {"seq_len": 2048, "global_batch": 8}}
SERVING = {"view": "serve", "model": "llama-3.2-1b", "gpu": "h100-sxm", "input-len": 128, "output-len": 16, "tp": 1}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 768, "n_positions": 2048}
SCRIPT = """torchrun --nproc_per_node 4 --nnodes 1 pretrain_gpt.py --bf16 --num-layers 4 --hidden-size 1024 \\
  --num-attention-heads 8 --seq-length 1024 --max-position-embeddings 1024 --vocab-size 32000 \\
  --micro-batch-size 1 --global-batch-size 16 --tensor-model-parallel-size 4"""
EXAMPLES = Path(__file__).parents[1] / "examples"
DESK, PHONE = {"width": 900, "height": 400}, {"width": 360, "height": 500}
HIDE_CHARTS = "document.querySelectorAll('.charts').forEach((each) => (each.hidden = true))"
VISITS = itertools.count()
RAW = re.compile(r"(?<!\S)--[a-z]|\b(system|train|serve|rl|plan|env)\.[a-z]|\b[a-z]+_[a-z]+")
MARKUP = "<img src=x onerror=alert(1)></script><b id='bold'>$(x)"


@pytest.fixture(scope="module")
def server():
    with running("--time-limit", "240", "--workers", "1") as started:
        yield started


@pytest.fixture(scope="module")
def only_tab(server, browser):  # noqa: F811
    """All tests share it, since a new one costs seconds."""
    page = new_tab(browser, server.url, reduced_motion="reduce", permissions=["clipboard-read", "clipboard-write"])
    # So does drawing, which waits until a test shows a chart.
    page.add_init_script(f"onload = () => {HIDE_CHARTS}")
    return page


@pytest.fixture
def visit(server, only_tab):
    """Follows a link to a state. `anew` loads it as if in a new tab, which costs a second."""

    def opened(state=TRAINING, viewport=DESK, *, anew=False):
        if only_tab.url.startswith(server.url):
            only_tab.evaluate(f"sessionStorage.clear(), document.querySelector('dialog').close(), {HIDE_CHARTS}")
        else:
            anew = True
        only_tab.set_viewport_size(viewport)
        fragment, count = state.partition("#")[2] if isinstance(state, str) else urlencode(state), next(VISITS)
        address = f"{server.url}?visit={count}" if anew else only_tab.url.partition("#")[0]
        only_tab.goto(f"{address}#{fragment}&visit={count}")
        return settled(only_tab)

    only_tab.problems.clear()
    yield opened
    assert only_tab.problems == []


def chart(page, name):
    card = page.locator(f"[data-name='{name}']")
    card.evaluate("(card) => { card.parentElement.hidden = false; card.scrollIntoView(); }")
    return page.wait_for_selector(f"[data-name='{name}'] svg")


def settled(page):
    page.wait_for_selector("main[aria-busy=false]")
    return page


def control(page, name):
    return page.locator(f"#form [name='{name}']:enabled")


def taken(page, label):
    page.get_by_label(label, exact=True).check()
    page.wait_for_selector("#copy:enabled")
    return page.text_content("#take-text")


def printed(command):
    words = shlex.split(command.replace("\\\n", ""))
    return json.loads(CliRunner().invoke(command_line, [*words[1:], "--format", "json"]).stdout)


def side_by_side(page, once="th"):
    page.wait_for_selector(f"#pair tbody {once}")
    rows = page.eval_on_selector_all("#pair tbody tr", "rows => rows.map(row => [...row.cells].map(c => c.innerText))")
    return {label: cells for label, *cells in rows}


def drop(page, name, content, then="#imported", beside=()):
    """Waits for `then` to show, and for any answer. `beside` are the names and texts of more files."""
    page.evaluate(
        """(files) => {
          const dataTransfer = new DataTransfer();
          for (const [name, content] of files) {
            dataTransfer.items.add(new File([Array.isArray(content) ? new Uint8Array(content) : content], name));
          }
          document.getElementById("imported").hidden = true;
          document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
        }""",
        [[name, content if isinstance(content, str) else list(content)], *map(list, beside)],
    )
    page.wait_for_selector(then)
    return settled(page)


def paste(page, text):
    page.click("#import-open")
    page.fill("#import-text", text)
    page.click("dialog .primary")


def answer(page, fields):
    for label, text in fields.items():
        page.locator("#import-missing").get_by_label(re.compile(rf"^{re.escape(label)}( \(|$)")).fill(text)
    page.click("dialog .primary")
    page.wait_for_selector("dialog", state="hidden")
    return settled(page)


def typed(page, **texts):
    for name, text in texts.items():
        control(page, name.replace("_", "-")).fill(text)
    return settled(page)


def values(page, *names):
    return [control(page, name).input_value() for name in names]


def raw_words(page):
    """The keys and flags that show, but for those of commands and of the user's own file."""
    page.evaluate("assumed.open = true")
    texts = page.locator(
        "#problem, #answer, #warnings, #ranking, #pair-facts, #assumed, #field-error"
    ).all_inner_texts()
    return [line for text in texts for line in text.splitlines() if RAW.search(line) and "'s default)" not in line]


def test_training_follows_the_form_and_agrees_with_the_command_line(visit):
    page = visit()
    control(page, "gpu").select_option("a100-sxm-80gb")
    assert raw_words(settled(page)) == []
    page.locator("#assumed").get_by_text("Optimizer", exact=True).click()  # which starts its line under More settings
    page.keyboard.type("sgd")
    changed = JOB | {"system": {"gpu": "a100-sxm-80gb", "gpus": 2}, "train": JOB["train"] | {"optimizer": "sgd"}}
    plans = flopcast.search(changed).plans
    rows = settled(page).locator("#ranking tr:has(input)").all_inner_texts()
    assert len(rows) == len(plans)
    assert f"{plans[0].mfu:.1%} MFU" in page.inner_text("#answer")
    assert all(f"{plan.step_time_range_s[1] * 1e3:.0f} ms" in row for plan, row in zip(plans, rows, strict=True))

    assert printed(taken(page, "Command"))["plans"][0] == plans[0].to_dict()
    assert flopcast.search(parse_mapping(taken(page, "Job file"), "job.yaml")).plans[0] == plans[0]
    page.locator("#ranking tr:has(input)").nth(1).click()
    assert flopcast.predict(parse_mapping(taken(page, "This plan"), "plan.yaml")).step_time_s == plans[1].step_time_s
    page.click("#copy")
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#take-text")


def test_an_error_shows_beside_its_field_and_the_old_answer_is_withdrawn(visit):
    page = visit(TRAINING | {"tp": 3})
    assert "not a multiple" in page.inner_text("label:has([name=tp]:enabled) + #field-error")
    control(page, "tp").fill("")
    assert settled(page).locator("#field-error, [aria-invalid], [inert], #problem:visible").count() == 0
    control(page, "seq-len").fill("long")
    assert settled(page).locator("[aria-invalid=true]").get_attribute("name") == "seq-len"
    assert "'long' is not a number" in page.inner_text("label:has([name=seq-len]) + #field-error")
    assert page.evaluate("results.inert")
    assert page.is_disabled("#copy")  # what it held was the command for an older question
    typed(page, seq_len="2k", global_batch="")
    assert page.inner_text("#problem").startswith("Sequences a step: missing")
    assert raw_words(page) == []


def test_two_results_side_by_side_by_keyboard_and_a_link_that_restores_them(visit):
    page = visit()
    page.focus("#pin")
    page.keyboard.press("Enter")
    page.focus("[name=rank]:checked")
    page.keyboard.press("ArrowDown")
    first, second, *_ = flopcast.search(JOB).plans
    facts = side_by_side(page, "b.flag")
    assert [cell.split("\nlikely ")[0] for cell in facts["MFU"][:2]] == [f"{first.mfu:.1%}", f"{second.mfu:.1%}"]
    assert float(facts["MFU"][2].split("%")[0]) == pytest.approx(100 * (second.mfu / first.mfu - 1), abs=0.5)
    assert facts["MFU"][2].endswith("too close to call" if second.too_close_to_call else "worse")

    verdict = page.inner_text("#answer")
    assert side_by_side(visit(page.url, anew=True)) == facts
    assert page.inner_text("#answer") == verdict
    assert "GEMMs" in chart(page, 0).text_content()
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != light


def test_serving_its_export_and_then_a_link_to_a_comparison(visit, tmp_path, monkeypatch):
    page = visit(SERVING | {"concurrency": 4, "tp": 2})
    assert figure(printed(taken(page, "Command"))["plans"][0]["tpot_s"] * 1e3) in page.inner_text("#answer")
    assert "--tensor-parallel-size 2" in taken(page, "Export")
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.path().read_text().strip() == page.text_content("#take-text").strip()
    control(page, "software").select_option("trtllm")
    settled(page).wait_for_selector("#copy:enabled")
    assert "The forecast is for trtllm. This is for vllm" in page.inner_text("#take-warnings")

    visit(TRAINING | {"view": "compare", "offers": "a100-sxm-80gb=1"})
    page.select_option("#add-offer", "h200-sxm")
    assert "cheapest" not in settled(page).inner_text(".verdict")  # one price is no comparison
    page.get_by_label("Dollars an hour for h200-sxm").fill("x")
    assert settled(page).inner_text("#problem").startswith("Price: 'x'")
    page.get_by_label("Dollars an hour for h200-sxm").fill("4,50")
    rows = settled(page).locator("#ranking tr:has(input)").all_inner_texts()
    assert ["h200-sxm" in rows[0], "a100-sxm-80gb" in rows[1], len(rows)] == [True, True, 2]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(taken(page, "Job file"))
    assert [each["usd_per_gpu_hour"] for each in printed(taken(page, "Command"))["gpus"]] == [4.5, 1]
    assert "a100-sxm-80gb is the cheapest" in page.inner_text(".verdict")
    times_s = [
        flopcast.search(JOB | {"system": {"gpu": gpu, "gpus": 2}}).plans[0].step_time_s for gpu in ("a100", "h200")
    ]
    page.get_by_label("Dollars an hour for h200-sxm").fill(f"{1.03 * times_s[0] / times_s[1]:.2f}")
    assert "the cheapest is too close to call" in settled(page).inner_text(".verdict")


def test_markup_in_a_dropped_models_name_stays_text(visit):
    page = visit()
    drop(page, "config.json", json.dumps({"_name_or_path": MARKUP} | GPT2)).click("#pin")
    assert MARKUP in page.inner_text("h1")
    assert MARKUP in page.title()
    assert values(page, "model") == [MARKUP]
    assert side_by_side(page)["Model"][0] == MARKUP
    assert parse_mapping(taken(page, "Job file"), "job.yaml")["model"]["_name_or_path"] == MARKUP
    page.reload()
    assert MARKUP in settled(page).inner_text("h1")
    assert page.locator("#bold, img[src=x]").count() == 0

    drop(page, "config.json", json.dumps(GPT2 | {"n_layer": MARKUP}), then="#import-problem")
    assert "<img" in page.inner_text("#import-problem")
    page.click("#import-close")
    drop(page, MARKUP, "tokens\n100\n200\n")
    assert MARKUP in page.inner_text(".file")
    assert page.locator("#bold, img[src=x]").count() == 0


def test_a_model_is_found_by_typing_and_dropped_configs_of_one_name_stay_apart(visit):
    page = visit()
    for text in ("3B llama", "meta-llama/Llama-3.2-3B-Instruct"):
        control(page, "model").fill(text)
        assert page.locator("#models li").all_inner_texts() == ["llama-3.2-3b\n3.21B"]
    page.keyboard.press("Tab")
    assert settled(page).inner_text("h1").startswith("llama-3.2-3b")
    for layers in (2, 4):
        drop(page, "config.json", json.dumps(GPT2 | {"n_layer": layers, "notes": ["x" * 100] * 1000}))
    control(page, "model").fill("config")
    assert page.locator("#models li").all_inner_texts() == ["config.json\nyour gpt2", "config.json (2)\nyour gpt2"]
    page.locator("#models li").first.click()
    assert parse_mapping(taken(settled(page), "Job file"), "job.yaml")["model"]["n_layer"] == 2
    drop(page, "huge.log", "x" * 6_000_001, then="#import-problem")
    assert "limit of 6 MB" in page.inner_text("#import-problem")


def test_a_pasted_script_asks_for_what_it_lacks_and_stands_beside_the_best_at_any_price(visit):
    page = visit(TRAINING | {"gpus": 1})
    paste(page, SCRIPT.replace("--nnodes 1", "--nnodes $SLURM_NNODES").replace("size 16", "size $1"))
    page.get_by_label("$1").fill("16")
    assert "--set" not in page.inner_text("dialog")
    page.click("dialog .primary")
    answer(page, {"GPU": "a100", "GPUs": "4"})
    assert values(page, "seq-len", "global-batch", "tp") == ["1k", "16", ""]
    facts = side_by_side(typed(page, price="2", tokens="10M"), ":text-is('Cost of the run')")
    assert facts["Hardware"][:2] == ["4 × a100-sxm-80gb"] * 2
    assert "tp 4" in facts["Plan"][0]
    assert "better" in facts["Tokens a second"][2]
    assert all(re.match(r"\$.*\nlikely", cell) for cell in facts["Cost of the run"][:2])
    assert re.match(r"[\d.]+ (s|minutes)\n", facts["Time for the run"][0])
    assert "--tensor-model-parallel-size\t4\t" in page.inner_text("#settings")
    assert "--global-batch-size 16" in taken(page, "Export")
    page.set_viewport_size(PHONE)
    assert page.eval_on_selector("#settings .scroll", "(table) => table.scrollWidth <= table.clientWidth")


def test_a_launch_file_reads_the_files_that_it_names_if_they_are_dropped_with_it_or_later(visit):
    launch = "model_name_or_path: meta-llama/Llama-3.2-1B\nstage: sft\nfinetuning_type: full\nbf16: true\n"
    launch += "cutoff_len: 512\nper_device_train_batch_size: 1\ndeepspeed: configs/ds.json\n"
    stage = '{{"zero_optimization": {{"stage": {}}}, "bf16": {{"enabled": true}}}}'.format
    page = visit(TRAINING | {"price": 3})
    visit(TRAINING | {"view": "compare", "offers": "h100-sxm"})
    drop(page, "ds.json", stage(2), then="dialog", beside=[("sft.yaml", launch)])
    answer(page, {"GPUs": "2"})
    assert values(page, "gpu", "price") == ["h100-sxm", "3"]
    assert "sft.yaml, with ds.json" in page.inner_text(".file:visible")
    assert "zero 2" in side_by_side(page, ":text('zero 2')")["Plan"][0]
    drop(page, "ds.json", stage(1))
    assert "zero 1" in side_by_side(page, ":text('zero 1')")["Plan"][0]


def test_a_config_chosen_during_an_import_becomes_its_model(visit):
    page = visit()
    paste(page, '{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": true}}')
    page.locator("dialog").get_by_label("Sequence length").fill("512")
    drop(page, "ours.json", json.dumps(GPT2), then="dialog [name=model][value='ours.json']")
    page.click("dialog .primary")
    page.wait_for_selector("dialog :text-is('It still needs: GPUs.')")
    answer(page, {"GPUs": "2"})
    job = parse_mapping(taken(page, "Job file"), "job.yaml")
    assert (job["model"]["n_layer"], job["train"]["seq_len"], job["software"]) == (2, 512, "deepspeed")


def test_an_axolotl_file_and_its_lengths_get_the_command_lines_answer(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("qlora.yml", "lengths.csv"):  # with a smaller model, which is quicker to search
        Path(name).write_text((EXAMPLES / "launch" / name).read_text().replace("Llama-3.1-8B", "Llama-3.2-1B"))
    page = typed(visit(TRAINING | {"view": "finetune", "gpus": 1}), **{"train.examples": "20k"})
    drop(page, "qlora.yml", Path("qlora.yml").read_text(), then="dialog")
    answer(page, {"GPU": "a10g"})
    assert values(page, "lora-rank", "train.epochs", "train.examples") == ["16", "2", "20k"]
    drop(page, "lengths.csv", Path("lengths.csv").read_text())
    control(page, "instance").select_option("g5.12xlarge")
    settled(page).reload()
    found = printed(taken(settled(page), "Command"))
    assert found["plans"][0]["job"]["system"]["gpus"] == 4
    assert f"{figure(60 * found['plans'][0]['hours'])} minutes" in page.inner_text("#answer")
    settings = [row.split("\t") for row in page.locator("#settings tbody tr").all_inner_texts()]
    assert (
        settings
        == [[str(each[key]).lower() for key in ("setting", "present", "best")] for each in found["changes"]]
        != []
    )
    assert raw_words(page) == []

    assert "lengths.csv' is not here" in visit(page.url, anew=True).inner_text("#problem")


def test_rl_has_a_tab_whose_changes_apply_and_a_comparison_of_gpus(visit):
    load = {"model": "llama-3.2-1b", "gpus": 1, "rollouts": 64, "prompt-len": 128, "response-len": 512}
    page = visit({"view": "rl", "gpu": "h100-sxm"} | load)
    found = printed(taken(page, "Command"))
    assert f"A step takes {figure(found['plans'][0]['step_time_s'])} s" in page.inner_text(".verdict")
    assert raw_words(page) == []
    page.click("#pin")
    page.get_by_text("Apply").first.click()
    assert f"A step takes {figure(found['gains'][0]['step_time_s'])} s" in settled(page).inner_text(".verdict")
    assert side_by_side(page, ":text-is('not set')")["Load"][0] == "64 rollouts a step, of 128 + 512 tokens"

    visit({"view": "compare", "load": "rl", "offers": "h100-sxm=2,a100-sxm-80gb=9"} | load)
    assert "h100-sxm is the cheapest" in page.inner_text(".verdict")
    low_s, high_s = map(figure, found["plans"][0]["step_time_range_s"])
    assert f"({low_s} to {high_s} s)" in page.locator("#ranking tr:has(input)").first.inner_text()


def test_a_trace_replaces_the_load_and_a_missed_limit_is_the_red_figure(visit):
    page = visit(SERVING | {"rate": 5, "shared-prefix-len": 96, "price": 2})
    assert re.search(r"Prompt tokens cached\n7\d%", page.inner_text("#answer"))
    assert re.search(r"A million tokens\n\$[\d.]+\nlikely \$", page.inner_text("#answer"))
    drop(page, "requests.csv", "timestamp,input_len,output_len\n" + "".join(f"{i},{100 + i},8\n" for i in range(30)))
    assert "30 requests over 29.0 s" in page.text_content("#assumed")
    assert page.locator("[name=rate]:visible").count() == 0
    typed(page, ttft="1s", tpot="0.1ms")
    assert page.locator(".figures .bad dt").all_inner_texts() == ["Each later (TPOT)"]
    assert raw_words(page) == []


def test_a_log_is_set_beside_the_forecast_of_the_job(visit):
    page = visit(TRAINING | {"tp": 1, "pp": 1})
    line = " iteration {}/ 100 | elapsed time per iteration (ms): 9000.0 | global batch size: 8 |\n"
    drop(page, "run.log.gz", gzip.compress("".join(map(line.format, range(1, 30))).encode()), then="#diagnosis")
    assert "Not normal: a step takes 9.00 s" in page.inner_text("#diagnosis")
    assert page.locator("#diagnosis tbody tr").count() > 0
    typed(page, global_batch="16")
    assert "does not match the job" in page.wait_for_selector("#diagnosis .notice.bad").inner_text()


@pytest.mark.slow
def test_nothing_is_lost_and_back_undoes(visit):
    page = visit()
    page.click("#pin")
    page.locator("[name=rank]").nth(2).check()
    plan = page.inner_text("#answer .lines dd")
    assert typed(page, price="3").locator("[name=rank]").nth(2).is_checked()
    assert page.inner_text("#answer .lines dd") == plan
    control(page, "scale-out").select_option("tcp")
    assert side_by_side(settled(page), ":text-is('Network')")["Network"][:2] == ["not set", "tcp"]

    drop(page, "job.json", json.dumps(JOB | {"train": {"seq_len": 1024, "global_batch": 4}}))
    assert side_by_side(page, ":text('4 × 1,024')")["Load"][0].startswith("8 × 2,048")
    page.go_back()
    assert values(settled(page), "seq-len", "scale-out", "price") == ["2k", "tcp", "3"]
    page.check("[name=view][value=finetune]")
    settled(page).reload()
    settled(page).check("[name=view][value=train]")
    assert values(settled(page), "gpus", "scale-out") == ["2", "tcp"]


def test_on_a_phone_the_changes_that_fit_and_the_charts_are_in_view_and_a_change_applies(visit):
    page = visit(TRAINING | {"model": "llama-3.1-8b", "gpus": 1}, viewport=PHONE)
    assert raw_words(page) == []
    assert "optimizer state" in chart(page, "memory").text_content()
    boxes = "parts => parts.map(part => part.getBoundingClientRect().toJSON())"
    texts = page.eval_on_selector_all("[data-name=memory] svg text", boxes)
    assert min(box["height"] for box in texts) >= 11
    assert max(box["right"] for box in texts + page.eval_on_selector_all("#ranking td", boxes)) <= PHONE["width"]
    page.get_by_text("Apply").first.click()
    assert settled(page).inner_text(".verdict").startswith("A step takes")

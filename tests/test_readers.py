"""Every reader of users' files: damage gives an answer or a message, and another spelling gives the same answer."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
import run_files
import yaml
from helpers import job
from hypothesis import given, settings
from hypothesis import strategies as st

from flopcast import InputError, derive_chip
from flopcast.base.notes import Notes
from flopcast.calibration.cases import read_cases
from flopcast.calibration.diagnosis.verdict import observe
from flopcast.cli.files import command_for
from flopcast.interop.job_files import read_job
from flopcast.job.edit import has_phases, phase_jobs
from flopcast.job.validate import checked_job
from flopcast.models.sources import load_model
from flopcast.workloads.serving.request_traces import read_trace
from flopcast.workloads.training.lengths_file import read_lengths

ROOT = Path(__file__).parents[1]
TIMES_S = run_files.noisy(8, 12)


def launch(path):
    found = read_job(path, {"system.gpu": "h100"})
    return found if isinstance(found, dict) else found.imported().job


def jobs(path):
    phases = phase_jobs(found) if has_phases(found := launch(path)) else [found]
    return [checked_job({key: value for key, value in phase.items() if key != "name"}) for phase in phases]


def checkpoint(path):
    return load_model(path, Notes()).checkpoint


def lengths(path):
    return read_lengths(path, 2048, Notes())


def requests(path):
    trace = read_trace(path)
    return [None if column is None else column.tolist() for column in (*trace[:3], trace.reusable)]


def runs(path):
    return [(checked_job(case.job), case.measured) for case in read_cases([path], {}, Notes())]


def step_s(path):
    return observe(job(dp=32, zero=1), path, Notes()).pace.step_s


def samples(folder, names, read):
    return {name: (read, (ROOT / folder / name).read_text()) for name in names.split()}


OWN = "tests/data/readers"
LAUNCHES = {
    **samples("examples/launch", "qlora.yml deepspeed.json torchtitan.toml verl.sh megatron.sh", launch),
    **samples(OWN, "accelerate.yaml llamafactory.yaml swift.yaml trl.yaml trl.sh compose.yaml", launch),
    **samples(OWN, "nemo_rl.yaml verl.yaml trl_grpo.yaml", launch),
}
GOOD = {
    **LAUNCHES,
    **samples("examples", "phases.yaml", jobs),
    **samples("examples/chips", "h100.yaml", derive_chip),
    **samples(OWN, "hourly.yaml", jobs),
    **samples(OWN, "config.json", checkpoint),
    **samples(OWN, "lengths.csv lengths.jsonl", lengths),
    **samples(OWN, "sessions.csv dates.csv hashes.jsonl", requests),
    **samples(OWN, "runs.csv", runs),
    **{f"{tool}.log": (step_s, getattr(run_files, tool)(TIMES_S)) for tool in ("megatron", "torchtitan", "trainer")},
    "trainer_state.json": (step_s, run_files.trainer_state(TIMES_S, has_clock=True)),
    "profile.json": (step_s, run_files.trace({"matmul": 1.0}, layers=1)),
}
VALUES = """0 -1 0.5 1e999 null true NaN auto [] {} [[1]] [null] {"a":1} "" "{" ${a} ${mul:} $X $(x) ² 1,5 / *a"""
DAMAGE = [*VALUES.split(), "9" * 30, "9" * 5000, *"\"'`$(){}[]<>|&;#\\\n\t =-,.:\0", ""]
WORD = re.compile(r'"[^"\n]*"|[\w./-]+|\W')
SWITCHES = {True: ["true", "True", "yes", "on"], False: ["false", "False", "no", "off"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def saved(folder, name, text, encoding="utf-8"):
    return run_files.saved(folder, text.encode(encoding), name)


@pytest.mark.parametrize("name", GOOD)
@settings(max_examples=12)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_file_gives_an_answer_or_one_line(folder, name, random):
    read, text = GOOD[name]
    words = WORD.findall(text)
    places = [index for index, word in enumerate(words) if word != " "]
    for index in random.sample(places, random.choice([1, 1, 3])):
        words[index] = random.choice([name, *DAMAGE])
    path = saved(folder, name, "".join(words))
    for attempt in (read, lambda path: command_for([path])):
        try:
            attempt(path)
        except InputError as error:
            assert re.fullmatch(r".{15,1000}", str(error))


def respelled_yaml(text, random):
    """As any YAML 1.1 writer may, which is what the training tools read."""

    class Writer(yaml.SafeDumper):
        def represent_bool(self, value):
            return self.represent_scalar("tag:yaml.org,2002:bool", random.choice(SWITCHES[value]))

    Writer.add_representer(bool, Writer.represent_bool)
    style = {"default_flow_style": random.choice([True, False, None]), "indent": random.choice([2, 4])}
    return yaml.dump(yaml.safe_load(text), Dumper=Writer, sort_keys=random.random() < 0.5, **style)


def respelled_json(text, random):
    return json.dumps(json.loads(text), indent=random.choice([None, 1, "\t"]))


def respelled_script(text, random):
    def number(found):
        forms = ["{}", '"{}"', "'{}'", "$(({} * 1))", "${{UNSET:-{}}}", "$(echo {})"]
        return random.choice(["=", " "] if found[1] == " " else "=") + random.choice(forms).format(found[2])

    lines = (re.sub(r"(?<=\w)([ =])(\d+)(?= \\$)", number, line) for line in text.split("\n"))
    return "\n".join(lines).replace(" \\\n", random.choice([" ", " \\\n", "\t\\\n"]))


def respelled_table(text, random):
    rows, file = list(csv.reader(text.splitlines())), io.StringIO()
    order = random.sample(range(len(rows[0])), len(rows[0]))
    style = {"delimiter": random.choice(",;\t|"), "quoting": random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
    csv.writer(file, lineterminator="\n", **style).writerows([row[index] for index in order] for row in rows)
    return random.choice(["", "Exported on Monday\n\n"]) + file.getvalue()


def respelled_log(text, random):
    return text.replace("\n", "\n" + random.choice(["", " 3: ", "[default0]:"])).replace(" ", random.choice(" \xa0"))


RESPELLED = {
    **dict.fromkeys((".yaml", ".yml"), respelled_yaml),
    ".json": respelled_json,
    ".sh": respelled_script,
    ".csv": respelled_table,
    ".log": respelled_log,
}


@pytest.mark.parametrize("name", GOOD)
@settings(max_examples=5)
@given(random=st.randoms(use_true_random=True))
def test_another_spelling_gives_the_same_answer(folder, name, random):
    read, text = GOOD[name]
    expected = read(saved(folder, name, text))
    text = RESPELLED.get(Path(name).suffix, lambda text, _: text)(text, random)
    text, encoding = text.replace("\n", random.choice(["\n", "\r\n"])), random.choice(["utf-8", "utf-8-sig", "utf-16"])
    assert read(saved(folder, name, text, encoding)) == expected


@pytest.mark.parametrize("key", ["activation_offloading", "deepspeed", "fsdp"])
@pytest.mark.parametrize("word", ["no", "Off"])
def test_a_feature_that_yaml_1_1_switches_off_is_off(folder, key, word):
    text = GOOD["trl.yaml"][1]
    assert launch(saved(folder, "a.yaml", f"{text}{key}: {word}")) == launch(saved(folder, "a.yaml", text))


@pytest.mark.parametrize(("first", "expected_s"), [("250,5", 1.2495), ("250", None), ("0.25", 0.00125)])
def test_a_point_beside_semicolons_is_read_as_its_column_shows(folder, first, expected_s):
    path = saved(folder, "trace.csv", f"arrival_ms;input_len;output_len\n{first};1;1\n1.500;1;1\n")
    if expected_s is None:
        with pytest.raises(InputError, match=r"line 3: .* could be 1\.500 or 1500"):
            requests(path)
    else:
        assert requests(path)[0] == pytest.approx([0, expected_s])


def test_a_slip_in_a_column_of_runs_is_sent_to_a_figure_of_the_forecast(folder):
    with pytest.raises(InputError, match=r"unknown column 'step_time'; nearest: (\w+, )?step_time_s\b"):
        runs(saved(folder, "runs.csv", GOOD["runs.csv"][1].replace("step_time_s", "step_time")))


def test_modelopts_file_stands_for_its_checkpoint(tmp_path):
    saved(tmp_path, "config.json", GOOD["config.json"][1])
    path = saved(tmp_path, "hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}')
    assert command_for([path]) == ["model", str(tmp_path)]

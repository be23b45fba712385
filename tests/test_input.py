"""Quantities and files as people write them."""

import json

import pytest
from helpers import job, read_documents
from hypothesis import given
from hypothesis import strategies as st

from flopcast import InputError, predict
from flopcast.io.files import decode, parse_mapping, read_mapping, write_whole
from flopcast.job.edit import with_fields
from flopcast.job.schema import Plan, System, Train
from flopcast.job.validate import checked_job
from flopcast.software.stacks import load_stack

CLEAN = {"model": "gpt2", "system": {"gpu": "h100"}, "train": {"seq_len": 1024, "global_batch": 8}}
TEXTS = {
    "yaml": "# café\nmodel: gpt2\nsystem: {gpu: h100}\ntrain:\n  seq_len: 1k\n  global_batch: 8\n",
    "json": json.dumps(CLEAN, indent=2),
    "jsonl": json.dumps(CLEAN) + "\n\n",
    "toml": 'model = "gpt2"\n[system]\ngpu = "h100"\n[train]\nseq_len = 1024\nglobal_batch = 8\n',
}


@pytest.mark.parametrize(
    "text", [8192, 8192.0, "8192", "8k", "8K", " 8 k", "8,192", "8_192", "8.192e3", "8 192", "8'192", "0.0078125M"]
)
def test_lengths_count_in_powers_of_1024(text):
    assert checked_job(job(train={"seq_len": text})).train.seq_len == 8192


@pytest.mark.parametrize(
    ("text", "tokens"), [("15T", 15e12), ("1.1t", 11e11), ("300B", 3e11), ("500M", 5e8), (2e12, 2e12)]
)
def test_token_budgets_count_in_powers_of_1000(text, tokens):
    assert checked_job(job(train={"tokens": text})).train.tokens == tokens


@pytest.mark.parametrize(
    "text", [0, -1, 1.5, "8.192", "8,1", "8kb", "1B", "1G", "", True, [8], float("nan"), float("inf"), 10**400]
)
def test_bad_lengths_are_refused_by_name(text):
    with pytest.raises(InputError, match=r"^train\.seq_len: "):
        checked_job(job(train={"seq_len": text}))


@pytest.mark.parametrize(
    ("field", "text", "number"),
    [
        ("usd_per_gpu_hour", "2,5", 2.5),
        ("usd_per_gpu_hour", "0,125", 0.125),
        ("usd_per_gpu_hour", "$2.50", 2.5),
        ("storage_gb_s", "1,250", 1250),
        ("storage_gb_s", "40 GB/s", 40),
        ("scale_out_gbps_per_gpu", "400Gbps", 400),
        ("restart_s", "10min", 600),
    ],
)
def test_decimal_commas_and_units(field, text, number):
    assert getattr(checked_job(job(system={field: text})).system, field) == number


@pytest.mark.parametrize("text", ["40 GB", "40 tb/s", "40s", "1,00", "1,234,5", "1234,567", "50%"])
def test_another_unit_or_a_stray_comma_is_refused(text):
    with pytest.raises(InputError, match=r"^system\.storage_gb_s: "):
        checked_job(job(system={"storage_gb_s": text}))


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("{a: 4,096, b: 1,048,576, c: 2,5, d: [8,192]}", {"a": "4,096", "b": "1,048,576", "c": "2,5", "d": [8, 192]}),
        ("a: 8\n192:\n", {"a": 8, 192: None}),
        (
            "{a: no, b: 010, c: 1e3, d: '1', e: ~, f: True}",
            {"a": "no", "b": 10, "c": 1e3, "d": "1", "e": None, "f": True},
        ),
        ("a: &x {p: 1, q: 2}\nb: {q: 3, <<: *x}", {"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 3}}),
        ("a: &x 1_000\nb: *x\nc: &x 2\nd: *x", {"a": 1000, "b": 1000, "c": 2, "d": 2}),
        ("{a: 1_000.5, b: 1_500e6, c: 1_0_x}", {"a": 1000.5, "b": 1.5e9, "c": "1_0_x"}),
        ("```yaml\na: 2025-13-01\n```\n", {"a": "2025-13-01"}),
    ],
)
def test_yaml_is_read_as_its_author_meant(text, content):
    assert parse_mapping(text, "a.yaml") == content


def test_a_profile_is_read_like_a_job():
    loose = {"Base": "Megatron", "Overlap": {"DP": "0,5"}, "kernels": {"Launch-s": "20us", "library": "Torch"}}
    plain = {"base": "megatron", "overlap": {"dp": 0.5}, "kernels": {"launch_s": 2e-5, "library": "torch"}}
    assert load_stack(loose) == load_stack(plain) != load_stack("megatron")


def test_letter_case_hyphens_and_words_for_switches():
    loose = job(
        "Llama3.1_8B", "H100 SXM", "Megatron", train={"Precision": "BF16"}, **{"TP": 2, "sequence-parallel": "on"}
    )
    assert predict(loose).job == predict(job(tp=2, sequence_parallel=True)).job


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix_tells", [True, False])
def test_files_as_people_save_them(tmp_path, form, encoding, suffix_tells):
    path = tmp_path / f"job.{form.upper() if suffix_tells else 'txt'}"
    path.write_bytes(TEXTS[form].replace("\n", "\r\n").encode(encoding))
    assert checked_job(read_mapping(str(path))) == checked_job(CLEAN)


@pytest.mark.parametrize("text", ["{}", "m,k,n,Time (µs)\n1,2,3,4\n", "model: gpt2 # café", "name: “Müller” × 2 €…"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_no_encoding_changes_a_character(text, encoding):
    assert decode(text.encode(encoding), "file") == text


def test_a_stray_windows_byte_does_not_put_the_byte_order_mark_into_the_first_name():
    saved, appended = "timestamp,note\n".encode("utf-8-sig"), "1,café\n".encode("cp1252")
    assert decode(saved + appended, "file") == "timestamp,note\n1,café\n"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\xa0\x1a")))
def test_valid_utf8_is_never_taken_for_another_encoding(text):
    assert decode(f"# {text}".encode(), "file") == f"# {text}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"", "empty"),
        ("a.json", b"  \n", "empty"),
        ("a.yaml", b"model: a\nmodel: b\n", "line 2: found duplicate key"),
        ("a.json", b'{"model": 1, "model": 2}', "'model' is given twice"),
        ("a.json", b'{\n "model": gpt2\n}', "line 2, column 11"),
        ("a.toml", b"model = gpt2", "not valid TOML.*need straight quotes"),
        ("a.toml", b"a = 1\na = 2\n", "'a' is given twice"),
        ("a.yaml", b"a:\n\tb: 1\n", "line 2: the line is indented with a tab"),
        ("a.yaml", b"a: {b: 1\nc: 2\n", "opens on line 1"),
        ("a.json", b'{"a": "\\ud83d\\ude00", "b": "\\ud800"}', "half of a character"),
        ("a.yaml", b"a: *b", "the alias 'b'"),
        ("a.yaml", b"a: &b [*b]", "the alias 'b'"),
        ("a.yaml", b"a: !!int x", "tag is wrong"),
        ("a.yaml", b"model: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", b"just words", "expected keys and values"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.yaml", b"[" * 5000, "not valid YAML"),
        ("a.yaml", b"\x89PNG\r\n\x1a\n\0\0\0", "not a text file"),
        ("a.yaml", "model: gpt2".encode("utf-16-le"), "save it as UTF-8"),  # without a byte-order mark
        ("a.yaml", b"#" * (2**20 + 1), "limited to"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_mapping(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yaml", "a: 1\n---\na: 2\n"), ("a.yaml", "- a: 1\n- a: 2"), ("a.json", '[{"a": 1}, {"a": 2}]')],
)
def test_several_jobs_in_a_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [each.content for each in read_documents(str(tmp_path / name))] == [{"a": 1}, {"a": 2}]


def test_a_path_that_is_not_utf8_can_be_named_in_a_result():
    with pytest.raises(InputError) as refusal:
        read_mapping("\udcff.yaml")
    assert str(refusal.value).encode().startswith(b"cannot read ?.yaml")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out").write_text("old")
    monkeypatch.setattr("pathlib.Path.replace", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_whole(tmp_path / "out", "new")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out", "old")]


def test_overrides():
    changed = with_fields(CLEAN, {"system.gpu.memory_gb": 96, "train.batch_tokens": "1M", "plan.tp": 2})
    assert changed["system"] == {"gpu": {"base": "h100", "memory_gb": 96}}
    assert predict(changed).job.train.global_batch == 1024
    assert CLEAN["system"] == {"gpu": "h100"}


FIELDS = [
    f"{name}.{field}"
    for name, section in (("system", System), ("train", Train), ("plan", Plan))
    for field in section.__struct_fields__
]
FIELDS += [
    "model",
    "software",
    "plan",
    "model.n_layer",
    "model.model_type",
    "model.base",
    "system.gpu.base",
    "system.gpu.memory_gb",
]
ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_characters="/"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4) | st.integers(), inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(FIELDS), ANYTHING, min_size=1, max_size=2))
def test_any_value_gives_an_answer_or_a_one_line_refusal(fields):
    try:
        assert 0 < predict(with_fields(CLEAN, fields)).step_time_s < float("inf")
    except InputError as error:
        assert ":" in str(error) and "\n" not in str(error)

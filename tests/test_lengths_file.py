"""Files of lengths, as people save them."""

import json
import random

import pytest
from helpers import job, llama

from flopcast import InputError, predict
from flopcast.base.notes import Notes
from flopcast.io.files import without_files
from flopcast.job.schema import Lengths
from flopcast.workloads.training.lengths_file import read_lengths

LENGTHS = [120, 1500, 37, 120]


def lines(pattern, header=None):
    rows = [pattern.format(n=length, i=index, rest=length - 10) for index, length in enumerate(LENGTHS)]
    return "\n".join([header, *rows] if header else rows) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, notes=None):
        (tmp_path / "lengths.csv").write_text(text)
        return read_lengths(str(tmp_path / "lengths.csv"), 2048, notes or Notes())

    return read


@pytest.mark.parametrize(
    "text",
    [
        lines("{n}"),
        lines("{n}.0"),
        lines("{n:.18e}"),
        lines('"{n}"', '"length"'),
        lines("{n}", "Num Tokens"),
        lines("{n}", "whatever"),
        lines("{i},{n}"),
        lines("{i},{n}", ",0"),
        lines("{i},{n}", ",length"),
        lines("x{i};{n};9", "id;n_tokens;chars"),
        lines('"{n:,}"', "Tokens of my dataset\n\nlength"),
        lines("10\t{rest}", "prompt_tokens\tcompletion_tokens"),
        lines("10,{rest},{n}", "prompt_len,response_len,total_tokens"),
        lines('{{"id": "a", "length": {n}}}'),
        lines('{{"messages": [{{"content": "Hi"}}], "Length": {n}}}'),
        "\n".join(json.dumps({"input_ids": [0] * length}) for length in LENGTHS),
        json.dumps(LENGTHS),
        json.dumps({"lengths": LENGTHS}, indent=1),
        json.dumps({"id": [*"abcd"], "num_tokens": LENGTHS}),
        json.dumps({"length": dict(enumerate(LENGTHS))}),
        json.dumps({"tokens": [37, 120, 1500], "counts": [1, 2, 1]}),
        *(f"length,{count}\n37,1\n120,2\n1500,1\n" for count in ("freq", "n", "num_samples")),
        lines("10,{rest}", "source_len,target_len"),
        "120, 1500, 37, 120",
        lines("{i},{n}", "id,length") + "Total,1777\n",
        "length,count\n37,1\n120,2\n1500,1\n99,0\n",
    ],
)
def test_each_way_to_save_them_gives_the_same_lengths(read, text):
    assert read(text) == Lengths(tokens=[37, 120, 1500], counts=[1, 2, 1])


@pytest.mark.parametrize(
    "text",
    [
        ",length\ncount,200.0\nmean,310.0\nstd,200.0\nmax,1500.0\n",
        '{"mean_length": 310, "total_tokens": 62000, "count": 200}',
        lines("{i},{n}", "id,length") + "Average,444\n",
    ],
)
def test_statistics_are_not_taken_for_lengths(read, text):
    with pytest.raises(InputError, match=r"has statistics.*train\.lengths\.mean"):
        read(text)


def test_a_pair_is_as_long_as_its_longer_answer_and_its_prompt(read):
    pairs = read("prompt_len,chosen_len,rejected_len\n100,50,100\n100,500,300\n")
    assert pairs == Lengths(tokens=[200, 600], counts=[1, 1], shorter_share=550 / 800)


def test_a_large_file_keeps_its_tokens_its_cuts_and_its_longest(read):
    rng = random.Random(0)
    lengths = [1 + int(rng.lognormvariate(6, 1)) for _ in range(5000)]
    found = read("\n".join(map(str, lengths)))
    bins = [*zip(found.tokens, found.counts, strict=True)]
    assert len(bins) < 70 and found.tokens[-1] == max(lengths)
    assert sum(count for tokens, count in bins if tokens > 2048) == sum(length > 2048 for length in lengths)
    assert sum(tokens * count for tokens, count in bins) == pytest.approx(sum(lengths), rel=1e-3)


def test_examples_without_tokens_are_left_out_aloud(read):
    assert read("length\n0\n5\n", notes := Notes()).tokens == [5] and "1 of 2" in notes.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("length\n", "no rows"),
        ("length\n5\n-3\n", "line 3: length: '-3' is not a whole number"),
        ("5\nabc\n", "line 2: length: 'abc' is not a number"),
        ("length\n0\n", "every length is 0"),
        ("7,120\n9,300\n", "head the column"),
        ("characters\n400\n100\n", "head the column"),
        ("length,tokens\n400,100\n", "could both be"),
        ("prompt_len,chars\n400,100\n", "head the column"),
        ('{"instruction": "Say hi", "output": "Hi"}\n', "is the dataset itself"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}\n', "is the dataset itself"),
        ('{"turns": ["Hi", "Hello"]}\n', "is not a number"),
        ("length\n99999999999\n", "from 0 to 67,108,864"),
    ],
)
def test_a_file_that_is_not_clear_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=f"^train.lengths: .*{message}"):
        read(text)


def test_a_resolved_job_needs_no_file_and_the_page_reads_none(tmp_path):
    (path := tmp_path / "lengths.csv").write_text(lines("{n}"))
    raw = job(llama(), train={"lengths": str(path)})
    first = predict(raw)
    with without_files():
        assert predict(first.to_dict()["job"]).hours == first.hours
        with pytest.raises(InputError, match="cannot be opened from here"):
            predict(raw)

"""Examples of uneven length, against batches that are drawn, padded and packed one by one."""

import random
from functools import cache
from statistics import mean

import pytest
from field_probes import probes_of
from helpers import job, llama
from msgspec import structs
from test_field_effects import fault_of, idle_fields

from flopcast import InputError, predict, search
from flopcast.job.edit import with_fields
from flopcast.job.schema import Train
from flopcast.report.training import prediction_text, search_text

SEQ_LEN, MULTIPLE = 2048, 64
_RANDOM = random.Random(1)
LENGTHS = [1 + int(_RANDOM.lognormvariate(5.8, 0.9)) for _ in range(20_000)]
CUT = [min(length, SEQ_LEN) for length in LENGTHS]
PASSES = ("matmul", "attention", "pointwise", "casts", "loss", "host_launch")


def tuning(micro_batch=4, dp=1, plan=None, **train):
    train = {"seq_len": SEQ_LEN, "global_batch": micro_batch * dp, "lengths": {"tokens": LENGTHS}} | train
    train = {"weight_dtype": "bf16"} | train
    return job(
        llama(layers=4, width=2048), "a100", "transformers", {}, train, dp=dp, micro_batch=micro_batch, **plan or {}
    )


def passes_s(result):
    return sum(result.step_breakdown_s[part] for part in PASSES)


@cache
def batch_s(size, width):
    return passes_s(predict(tuning(size, seq_len=width, lengths=None, attention="eager")))


def padded_widths(size, lengths, multiple=1):
    return [-(-max(lengths[at : at + size]) // multiple) * multiple for at in range(0, len(lengths) - size + 1, size)]


def shuffled(epochs=4):
    rng = random.Random(2)
    return [length for _ in range(epochs) for length in rng.sample(CUT, len(CUT))]


@pytest.mark.parametrize(
    ("size", "ranks", "accumulation", "zero"), [(1, 1, 1, 0), (1, 8, 4, 0), (4, 8, 1, 0), (4, 4, 4, 3)]
)
def test_a_step_waits_for_the_slowest_ranks_real_batches(size, ranks, accumulation, zero):
    times_s = [batch_s(size, width) for width in padded_widths(size, shuffled(), MULTIPLE)]
    between_waits = 1 if zero == 3 else accumulation
    span = ranks * between_waits
    waits_s = [
        max(sum(times_s[at + rank : at + span : ranks]) for rank in range(ranks))
        for at in range(0, len(times_s) - span + 1, span)
    ]
    train = {"global_batch": size * ranks * accumulation, "pad_to_multiple_of": MULTIPLE, "attention": "eager"}
    result = predict(tuning(size, ranks, {"zero": zero}, **train))
    assert passes_s(result) == pytest.approx(accumulation * mean(times_s), rel=0.015)
    slowest_s = passes_s(result) + result.step_breakdown_s["stragglers"]
    assert slowest_s == pytest.approx(mean(waits_s) * accumulation / between_waits, rel=0.025)


def test_short_batches_wait_for_the_host_although_the_mean_batch_would_not():
    tokens = {"tokens": [16, 4096], "counts": [1, 1]}
    result = predict(tuning(1, seq_len=4096, lengths=tokens, attention="eager"))
    assert passes_s(result) == pytest.approx((batch_s(1, 16) + batch_s(1, 4096)) / 2, rel=1e-6)


@pytest.mark.parametrize("size", [1, 2, 8, 32])
def test_padding_is_that_of_real_batches(size):
    lengths = shuffled()
    expected = 1 - sum(lengths) / (size * sum(padded_widths(size, lengths)))
    assert predict(tuning(size)).padding_share == pytest.approx(expected, abs=0.005)


def test_other_ways_to_pad():
    assert predict(tuning(padding="seq_len")).padding_share == pytest.approx(1 - mean(CUT) / SEQ_LEN, abs=1e-3)
    assert predict(tuning(padding="none")).padding_share == 0
    lengths, run = shuffled(), 50 * 8
    grouped = [length for at in range(0, len(lengths), run) for length in sorted(lengths[at : at + run])]
    expected = 1 - sum(grouped) / (8 * sum(padded_widths(8, grouped)))
    assert predict(tuning(8, group_by_length=True)).padding_share == pytest.approx(expected, abs=0.003)


def test_memory_is_that_of_the_longest_batch():
    short = {"tokens": [100, 700], "counts": [9999, 1]}
    result = predict(tuning(lengths=short, attention="flash"))
    assert result.worst_batch_tokens == 4 * 700
    assert result.peak_memory_gib == predict(tuning(seq_len=700, lengths=None, attention="flash")).peak_memory_gib


def test_the_worst_padding_free_batch_is_near_that_of_a_real_run():
    lengths = shuffled(epochs=1)
    most = max(sum(lengths[at : at + 16]) for at in range(0, len(lengths), 16))
    assert most <= predict(tuning(16, padding="none")).worst_batch_tokens <= 1.25 * most


def test_a_sample_of_a_larger_dataset_leaves_room_for_longer_examples():
    whole = predict(tuning(1, seq_len=2**16)).worst_batch_tokens
    sample = predict(tuning(1, seq_len=2**16, lengths={"tokens": LENGTHS[:300]}, examples=len(LENGTHS)))
    assert whole == max(LENGTHS) and sample.worst_batch_tokens > 2 * max(LENGTHS[:300])


def test_packing_fills_sequences_as_best_fit_does():
    sequences = 0
    for at in range(0, 4000, 1000):
        rooms = []
        for length in sorted(CUT[at : at + 1000], reverse=True):
            if fitting := [room for room in rooms if room >= length]:
                rooms.remove(min(fitting))
            rooms.append(min(fitting, default=SEQ_LEN) - length)
        sequences += len(rooms)
    result = predict(tuning(1, packing=True, padding="seq_len"))
    assert result.padding_share == pytest.approx(1 - sum(CUT[:4000]) / (sequences * SEQ_LEN), abs=0.005)
    assert result.steps == pytest.approx(sum(CUT) / SEQ_LEN, rel=0.01)


def test_packed_examples_attend_only_to_themselves_unless_the_mask_is_dense():
    def attention_s(**train):
        return predict(tuning(**train)).step_breakdown_s["attention"]

    eighths, apart = {"tokens": [1024]}, attention_s(micro_batch=8, seq_len=1024, lengths=None, attention="flash")
    packed = {"micro_batch": 1, "seq_len": 8192, "lengths": eighths}
    assert attention_s(**packed, packing=True, attention="flash") == pytest.approx(apart, rel=0.01)
    whole = attention_s(**packed, packing="wrapped", attention="sdpa")
    assert whole > 5 * apart and attention_s(**packed, packing=True, attention="sdpa") > 1.8 * whole


def test_ranks_wait_for_the_packed_sequence_with_the_most_attention():
    def packed(dp, tokens, counts):
        lengths = {"tokens": tokens, "counts": counts}
        return predict(tuning(1, dp, seq_len=2**14, lengths=lengths, packing=True, attention="flash"))

    mixed = packed(8, [2**10, 2**14], [16, 1])  # half of the sequences hold one example, so nearly every step has one
    slowest_s = passes_s(mixed) + mixed.step_breakdown_s["stragglers"]
    assert slowest_s == pytest.approx(passes_s(packed(1, [2**14], [1])), rel=0.005) and slowest_s > 1.1 * passes_s(
        mixed
    )


def test_the_run_follows_from_the_examples_and_the_epochs():
    result = predict(with_fields(tuning(epochs=3, failures=False), {"system.usd_per_gpu_hour": 2}))
    assert (result.steps, result.tokens) == (15_000, 3 * sum(CUT))
    assert result.cut_examples == sum(length > SEQ_LEN for length in LENGTHS)
    assert result.hours == pytest.approx(15_000 * result.step_time_s / 3600) == pytest.approx(result.cost_usd / 2)
    assert predict(tuning(lengths=None, steps=60, failures=False)).steps == 60


def test_a_mean_and_a_spread_are_lognormal():
    lognormal = predict(tuning(lengths={"mean": 495, "spread": 1.117}, examples="20k"))  # as LENGTHS were drawn
    listed = predict(tuning())
    assert lognormal.job.train.examples == 20_000
    assert lognormal.hours == pytest.approx(listed.hours, rel=0.02)
    assert lognormal.cut_share == pytest.approx(listed.cut_share, rel=0.15)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"lengths": None, "examples": 1000}, "train.lengths: missing"),
        ({"lengths": "lengths.npy"}, "numpy.savetxt"),
        ({"lengths": {"spread": 0.5}}, "a `mean` with any `spread`"),
        ({"lengths": "0"}, "train.lengths: "),
        ({"lengths": {"tokens": [3, 4], "counts": [1]}}, "one for each"),
        ({"plan": {"pp": 2}}, "not modelled in a pipeline"),
        ({"packing": True, "objective": "dpo"}, "not packed"),
        ({"lengths": {"tokens": [9], "shorter_share": 0.5}}, "those of pairs"),
    ],
)
def test_a_dataset_that_is_not_described_is_asked_for(train, message):
    with pytest.raises(InputError, match=message):
        predict(tuning(**train))


def test_a_mean_alone_describes_a_dataset_and_its_spread_is_disclosed():
    typed = tuning(lengths="300", examples="10k", epochs=2)
    result = predict(typed)
    assert result.tokens == pytest.approx(300 * 10_000 * 2, rel=0.01)
    assert any(note.startswith("train.lengths.spread: 0.8") for note in result.assumed)
    assert result.padding_share > 0.3 > 0.01 > predict(with_fields(typed, {"train.lengths.spread": 0})).padding_share


@pytest.mark.parametrize("length", [SEQ_LEN * 3 // 4, SEQ_LEN * 4])
def test_unmasked_packing_gives_a_long_example_one_whole_sequence(length):
    result = predict(tuning(lengths={"tokens": [length]}, examples=4000, packing="unmasked"))
    assert result.hours == pytest.approx(predict(tuning(lengths=None, steps=1000)).hours)


def test_epochs_alone_ask_for_the_dataset():
    result = predict(tuning(lengths=None, epochs=3, packing=True))
    assert result.hours is None and any("give train.examples and train.lengths" in each for each in result.warnings)


@pytest.mark.parametrize(
    "train", [{}, {"packing": True}, {"packing": "wrapped"}, {"packing": "unmasked"}, {"objective": "kto", "steps": 9}]
)
def test_a_resolved_job_gives_the_same_result(train):
    first = predict(tuning(2, 2, **train))
    again = predict(first.to_dict()["job"])
    assert structs.replace(again, assumed=[]) == structs.replace(first, assumed=[]) and not idle_fields(again)


@pytest.mark.parametrize("size", [1, 4])
def test_each_field_of_the_data_acts_or_says_that_it_does_not(size):
    raw = tuning(size, global_batch=8, lengths={"mean": 400, "spread": 1}, examples=5000)
    names = ("examples", "epochs", "steps", "tokens", "packing", "padding", "pad_to_multiple_of", "group_by_length")
    fields, before = {each.name: each.type for each in structs.fields(Train)}, predict(raw)
    assert not any(fault_of(predict, raw, before, f"train.{name}", probes_of(name, fields[name])) for name in names)


@pytest.mark.parametrize("software", ["transformers", "megatron"])
def test_a_search_finds_the_best_of_all_micro_batches(software):
    raw = with_fields(tuning(dp=2, global_batch=32, plan={"zero": 0, "recompute": "none"}), {"software": software})
    raw = with_fields(raw, {"plan.dp_overlap": True})
    by_size = {size: predict(with_fields(raw, {"plan.micro_batch": size})).step_time_s for size in (1, 2, 4, 8, 16)}
    best = search(with_fields(raw, {"plan.micro_batch": None})).plans[0]
    assert best.step_time_s == pytest.approx(min(by_size.values())) and by_size[16] > 1.2 * best.step_time_s


def test_the_text_has_the_hours_the_worst_batch_and_the_padding():
    raw = with_fields(tuning(), {"system.usd_per_gpu_hour": 1})
    text = " ".join(prediction_text(predict(raw)).split())
    assert all(each in text for each in ("are padding", "are cut at 2,048", "worst batch, of 8,192", " minutes", "$"))
    assert "GiB minutes" in " ".join(search_text(search(raw)).split())

"""`flopcast plan`: the laws' own optima, shapes, budgets and the cost over a model's life."""

import json
import math

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import flopcast
from flopcast.base.notes import Notes
from flopcast.cli.commands import flopcast as commands
from flopcast.studies.budgets.choice import LeastLifetimeCost, LeastLoss, Rates, ranked_shapes
from flopcast.studies.budgets.laws import load_law
from flopcast.studies.budgets.shapes import shapes_near

NODE = {"system": {"gpu": "h100", "gpus": 8, "usd_per_gpu_hour": 2}}
HALF_A_RUNG = 0.15  # sizes are 26 % apart, and then rounded to whole layers


def cli(*arguments):
    return CliRunner().invoke(commands, arguments)


def flat(shape):
    """6 FLOPs a parameter to train on a token and 2 to serve one, at one FLOP a second."""
    return Rates(6 * shape.parameters, 2 * shape.parameters)


def winner(goal, start=Rates(6, 2)):  # noqa: B008
    return ranked_shapes(goal, flat, start, 32_000)[0]


@pytest.mark.parametrize(("flops", "parameters"), [(5.76e23, 40e9), (1.71e24, 67e9)])
@pytest.mark.parametrize("start", [6, 0.1, 500])
def test_flat_efficiency_gives_hoffmanns_optimum(flops, parameters, start):
    """Hoffmann et al. 2022, approach 3: Figure 4 at Gopher's budget, and Table A3."""
    best = winner(LeastLoss(load_law("hoffmann-2022", Notes()), flops), Rates(start))
    assert best.parameters == pytest.approx(parameters, rel=HALF_A_RUNG)


def test_flat_efficiency_gives_chinchilla_under_the_replication():
    """Besiroglu et al. 2024 find that their fit agrees with 70B parameters on 1.4T tokens."""
    best = winner(LeastLoss(load_law(None, Notes()), 6 * 70e9 * 1.4e12))
    assert best.parameters == pytest.approx(70e9, rel=HALF_A_RUNG)


def test_flat_efficiency_gives_sardanas_optimum():
    """Sardana et al. 2024, Figure 1: for a 13B Chinchilla's loss and 2T tokens served, a 7B saves 1.7e22 FLOPs."""
    law = load_law("E=1.69,A=406.4,B=410.7,alpha=0.336,beta=0.283", Notes())
    tokens = (0.283 * 410.7 * 13e9**0.336 / (0.336 * 406.4)) ** (1 / 0.283)  # where both terms fall equally fast
    goal = LeastLifetimeCost(law, law.loss(13e9, tokens), 2e12)
    best = winner(goal)
    assert best.parameters == pytest.approx(7e9, rel=HALF_A_RUNG)
    saved = 6 * 13e9 * tokens + 2 * 13e9 * 2e12 - goal.score(best.parameters, flat(best))
    assert saved == pytest.approx(1.7e22, rel=0.05)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(20, 26), st.floats(0.28, 0.4), st.floats(0.28, 0.4))
def test_the_walk_loses_under_two_percent_of_compute_to_the_closed_form(exponent, alpha, beta):
    law, flops = load_law({"e": 1.7, "a": 400, "b": 1000, "alpha": alpha, "beta": beta}, Notes()), 10**exponent
    budget = 0.98 * flops / 6
    size = (alpha * 400 / (beta * 1000)) ** (1 / (alpha + beta)) * budget ** (beta / (alpha + beta))
    if 1e8 < size < 2e12:
        best = winner(goal := LeastLoss(law, flops))
        assert goal.score(best.parameters, flat(best)) <= law.loss(size, budget / size)


@pytest.mark.parametrize("parameters", [1e8, 1.3e9, 8e9, 70e9, 1e12])
def test_shapes_have_the_size_asked_for_and_suit_tensor_cores(parameters):
    for shape in shapes_near(parameters, 32_768):
        config = shape.config(4096)
        assert flopcast.describe_model(config)["parameters"] == shape.parameters
        assert shape.parameters == pytest.approx(parameters, rel=0.06)
        assert config["intermediate_size"] % 128 == shape.hidden % 256 == 0
        assert parameters < 30e9 or shape.kv_heads == 8


@pytest.fixture(scope="module")
def ten_days():
    return flopcast.plan_budget(NODE, days=10)


def test_every_plan_spends_the_days_and_keeps_its_margin(ten_days):
    assert len(ten_days.plans) == 5
    for plan in ten_days.plans:
        assert 9.99 < plan.days <= 10
        assert plan.is_safe
        assert plan.loss == pytest.approx(1.8172 + 482.01 / plan.parameters**0.3478 + 2085.43 / plan.tokens**0.3658)
    assert [plan.loss for plan in ten_days.plans] == sorted(plan.loss for plan in ten_days.plans)
    assert 10 < ten_days.plans[0].tokens / ten_days.plans[0].parameters < 40


def test_a_stored_plan_runs_again(ten_days):
    assert flopcast.predict(ten_days.to_dict()).days == ten_days.plans[0].days


def test_dollars_buy_what_the_same_days_do(ten_days):
    assert flopcast.plan_budget(NODE, dollars="$3,840", top=1).plans[0].loss == ten_days.plans[0].loss
    unsized = flopcast.plan_budget({"system": {"gpu": "h100", "usd_per_gpu_hour": 2}}, dollars=3840, days=12, top=1)
    assert (unsized.plans[0].job.system.gpus, unsized.days) == (8, 10)


def test_scarce_tokens_go_to_a_larger_model(ten_days):
    best = flopcast.plan_budget(NODE | {"train": {"tokens": "30B"}}, days=10, top=1).plans[0]
    assert best.tokens <= 30e9
    assert best.parameters > ten_days.plans[0].parameters


def test_memory_that_binds_is_said():
    found = flopcast.plan_budget({"system": {"gpu": "rtx-4090", "gpus": 1}}, days=300)
    assert found.plans[0].is_safe
    assert "No larger model fits" in found.warnings[0]


@pytest.mark.slow
def test_serving_favours_a_smaller_model_within_the_budget():
    found = flopcast.plan_budget(NODE, days=3, served_tokens="1T", top=2)
    best, other = found.plans[0], found.compute_optimal
    assert best.loss > other.loss and all(plan.loss == pytest.approx(best.loss, abs=1e-3) for plan in found.plans)
    assert best.parameters < other.parameters
    assert best.lifetime_cost_usd < other.lifetime_cost_usd
    hours = 1e12 / (1024 + 256) / best.serving.requests_per_s * best.serving.gpus / 3600
    assert best.lifetime_cost_usd == pytest.approx(best.cost_usd + 2 * hours)
    assert 2.9 < best.days <= 3 and all(plan.days <= 3 for plan in found.plans) and not found.warnings


def test_the_command_shows_the_law_and_whose_claim_the_loss_is(tmp_path):
    flags = ["plan", "--gpu", "h100", "--gpus", "2", "--days", "1"]
    text = " ".join(cli(*flags, "--report", str(tmp_path / "plan.html")).stdout.split())
    assert "Besiroglu" in text
    assert "not flopcast's measurement" in text
    assert "Besiroglu" in (tmp_path / "plan.html").read_text()
    (tmp_path / "law.yaml").write_text("E: 0\nA: 1\nB: 1\nalpha: 0.5\nbeta: 0.5\n")
    best = json.loads(cli(*flags, "--law", str(tmp_path / "law.yaml"), "--format", "json").stdout)["plans"][0]
    assert best["loss"] == pytest.approx(1 / math.sqrt(best["parameters"]) + 1 / math.sqrt(best["tokens"]))


@pytest.mark.parametrize(
    ("job", "given", "words"),
    [
        (NODE, {}, "--gpus and --days"),
        ({"system": {"gpu": "h100"}}, {"dollars": "1M"}, "--price"),
        (NODE, {"days": -1}, "days"),
        (NODE, {"days": 1, "law": "kaplan"}, "hoffmann-2022"),
        (NODE, {"days": 1, "law": "E=1,A=2"}, "law.b: missing"),
        (NODE | {"model": "llama-3.1-8b"}, {"days": 1}, "use `train`"),
        (NODE | {"train": {"lora_rank": 8}}, {"days": 1}, "pre-training"),
        (NODE | {"serve": {"input_len": 8}}, {"days": 1}, "--served-tokens"),
        (NODE | {"plan": {"tp": 3}}, {"days": 1}, "No model can be trained"),
    ],
)
def test_bad_budgets_are_refused(job, given, words):
    with pytest.raises(flopcast.InputError, match=words):
        flopcast.plan_budget(job, **given)

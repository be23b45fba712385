"""Presets for current models, against the sizes that their makers state."""

import pytest

from flopcast import describe_model, list_builtins
from flopcast.report.builtins import builtins_text


@pytest.mark.parametrize(
    ("preset", "billions", "active_billions"),
    [
        ("mistral-nemo-12b", 12.2, 12.2),
        ("mixtral-8x22b", 141, 39),
        ("qwen2.5-0.5b", 0.49, 0.49),
        ("qwen2.5-1.5b", 1.54, 1.54),
        ("qwen2.5-3b", 3.09, 3.09),
        ("qwen2.5-14b", 14.7, 14.7),
        ("qwen2.5-32b", 32.5, 32.5),
        ("qwen3-1.7b", 1.7, 1.7),
        ("qwen3-4b", 4.0, 4.0),
        ("qwen3-14b", 14.8, 14.8),
        ("qwen3-coder-480b-a35b", 480, 35),
        ("qwen3.5-27b", 27, 27),
        ("qwen3.5-35b-a3b", 35, 3),
        ("qwen3.5-122b-a10b", 122, 10),
        ("qwen3.5-397b-a17b", 397, 17),
        ("deepseek-v3.2", 671, 37),
        ("kimi-k2", 1026, 32),
        ("kimi-k2.5", 1026, 32),
        ("minimax-m2.5", 229, 10),
        ("nemotron-3-nano-30b-a3b", 31.6, 3.6),
        ("nemotron-3-super-120b-a12b", 120, 12),
        ("deepseek-v4-flash", 284, 13),
        ("deepseek-v4-pro", 1600, 49),
        ("glm-5", 744, 40),
        ("glm-5.2", 743, 39),
        ("kimi-linear-48b-a3b", 49.1, 3),
        ("devstral-2-123b", 125, 125),
        ("minimax-m3", 427, 26),
        ("kimi-k3", 2800, 104),
    ],
)
def test_a_preset_has_its_published_size(preset, billions, active_billions):
    facts = describe_model(preset)
    assert facts["parameters"] / 1e9 == pytest.approx(billions, rel=0.02)
    # Makers round, and may leave out the embedding and the head.
    tables = 2 * facts["sizes"]["vocab"] * facts["sizes"]["embed"]
    assert -0.5e9 < facts["active_parameters"] - active_billions * 1e9 < 0.5e9 + tables


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("gemma-4-26b-a4b", 25_233_141_760), ("gemma-4-31b", 30_697_345_280), ("qwen2.5-vl-7b", 7_615_616_512)],
)
def test_a_language_model_has_the_size_that_transformers_builds(preset, parameters):
    assert describe_model(preset)["text_parameters"] == parameters


def test_the_list_shows_every_preset_on_one_screen():
    models = list_builtins()["models"]
    text = builtins_text({"models": models})
    assert {each["name"] for each in models} <= set(text.replace(",", " ").split())
    assert text.count("\n") < 40

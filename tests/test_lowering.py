"""The collectives and saved bytes that the sharding rules must derive. Formulas: Korthikanti et al. 2022."""

from collections import Counter
from typing import get_args

import pytest

from flopcast.base.notes import Notes
from flopcast.cost.sizes import Sizes
from flopcast.graph.core import Kind
from flopcast.lower import kernels, recompute, shard
from flopcast.lower.lowering import lower
from flopcast.lower.placement import Layout
from flopcast.lower.program import Collective, Matmul
from flopcast.models.sources import load_model
from flopcast.software.profile import RecomputePolicy

S, B, H, A, T = 2048, 2, 12288, 96, 8
SBH = S * B * H


def lowered(name="gpt3-175b", block=1, dropout=True, tp=T, cp=1, **layout):
    model = load_model(name, Notes()).build(dropout=dropout)
    sizes = Sizes({**model.sizes, "seq": S, "batch": B}, {"dp": 1, "tp": tp, "cp": cp})
    return lower(model.blocks[block], Layout(**layout)), sizes


def collectives(steps, axis):
    return [step for step in steps if isinstance(step, Collective) and step.axis == axis]


def kinds(steps, axis):
    return Counter(step.kind for step in collectives(steps, axis))


def matmul_flops(steps, sizes):
    products = [step for step in steps if isinstance(step, Matmul) and step.part == "matmul"]
    return sum(2 * sizes.extent(each.m) * sizes.extent(each.k) * sizes.extent(each.n) for each in products)


@pytest.mark.parametrize("name", ["gpt3-175b", "llama-3.1-70b", "gemma-3-27b", "qwen3-8b"])
@pytest.mark.parametrize("fused", [False, True])
def test_collectives_of_tensor_parallelism(name, fused):
    program, _ = lowered(name, merges_projections=fused, fuses_pointwise=fused)
    assert kinds(program.forward, "tp") == kinds(program.backward, "tp") == {"all_reduce": 2}
    program, sizes = lowered(name, sequence_parallel=True, merges_projections=fused, fuses_pointwise=fused)
    assert kinds(program.forward, "tp") == {"all_gather": 2, "reduce_scatter": 2}
    assert kinds(program.backward, "tp") == {"all_gather": 4, "reduce_scatter": 2}
    steps = collectives(program.forward + program.backward, "tp")
    assert {sizes.bytes([step.buffer]) for step in steps} == {2 * S * B * sizes.dims["embed"]}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("sequence_parallel", "mode", "expected"),
    [
        (False, "none", SBH * (10 + 24 / T) + 5 * A * S * S * B / T),
        (False, "selective", SBH * (10 + 24 / T)),
        (False, "full", 2 * SBH),
        (True, "none", 34 * SBH / T + 5 * A * S * S * B / T),
        (True, "selective", 34 * SBH / T),
        (True, "full", 2 * SBH / T),
    ],
)
def test_saved_bytes_of_a_gpt_block(sequence_parallel, mode, expected, fused):
    layout = {"merges_projections": fused, "fuses_pointwise": fused, "sequence_parallel": sequence_parallel}
    program, sizes = lowered(attention="unfused", **layout)
    assert sizes.bytes(program.checkpointing[mode].saved) == expected


def test_keeping_gathered_inputs_trades_two_gathers_for_a_quarter_more_memory():
    lean, sizes = lowered(attention="unfused", sequence_parallel=True)
    whole, _ = lowered(attention="unfused", sequence_parallel=True, keeps_gathered_inputs=True)
    assert kinds(whole.backward, "tp") == {"all_gather": 2, "reduce_scatter": 2}
    lean_bytes, whole_bytes = (sizes.bytes(each.checkpointing["none"].saved) for each in (lean, whole))
    assert whole_bytes - lean_bytes == 4 * SBH * (1 - 1 / T)
    assert whole_bytes / lean_bytes == pytest.approx(1.25, abs=0.005)


@pytest.mark.parametrize(("fused", "mlp_tensors"), [(True, 3), (False, 4)])
def test_saved_bytes_of_a_llama_block(fused, mlp_tensors):
    program, sizes = lowered("llama-3.1-70b", dropout=False, sequence_parallel=True, fuses_pointwise=fused)
    # Four streams, Q, K, V, attention's output and the MLP's tensors; and a 4-byte log-sum per head.
    per_token = 2 * (4 * 8192 + 8192 + 2 * 1024 + 8192 + mlp_tensors * 28672) + 4 * 64
    assert sizes.bytes(program.checkpointing["none"].saved) == S * B * per_token / T


def test_context_parallelism_by_all_to_all():
    program, sizes = lowered("llama-3.1-70b", tp=2, cp=4, cp_style="all-to-all")
    assert kinds(program.forward, "cp") == kinds(program.backward, "cp") == {"all_to_all": 4}
    query, key = 2 * S * B * 8192 / 8, 2 * S * B * 1024 / 8
    assert [sizes.bytes([step.buffer]) for step in collectives(program.forward, "cp")] == [query, key, key, query]


@pytest.mark.parametrize(("style", "timing"), [("all-gather", "blocking"), ("ring", "ring")])
def test_context_parallelism_that_fetches_keys_and_values(style, timing):
    program, sizes = lowered("llama-3.1-70b", tp=2, cp=4, cp_style=style)
    assert kinds(program.forward, "cp") == {"all_gather": 2}
    assert kinds(program.backward, "cp") == {"all_gather": 2, "reduce_scatter": 2}
    steps = collectives(program.forward + program.backward, "cp")
    assert {(sizes.bytes([step.buffer]), step.timing) for step in steps} == {(2 * S * B * 1024 / 2, timing)}
    _, unsplit = lowered("llama-3.1-70b", tp=2)
    saved = program.checkpointing["none"].saved
    assert sizes.bytes(saved) == unsplit.bytes(saved) / 4


def test_a_parallel_block_reduces_once():
    program, _ = lowered({"model_type": "gptj", "n_embd": 4096, "n_layer": 2})
    assert kinds(program.forward, "tp") == kinds(program.backward, "tp") == {"all_reduce": 1}


def test_the_embedding_reduces_and_the_head_gathers():
    embedding, _ = lowered(block=0, sequence_parallel=True)
    assert (kinds(embedding.forward, "tp"), kinds(embedding.backward, "tp")) == (
        {"reduce_scatter": 1},
        {"all_gather": 1},
    )
    head, sizes = lowered(block=-1, sequence_parallel=True)
    # The logits stay split: only a statistic per token is reduced.
    assert [sizes.bytes([step.buffer]) for step in collectives(head.forward, "tp")] == [2 * SBH, 4 * S * B]


def test_the_backward_pass_has_twice_the_products():
    program, sizes = lowered()
    assert matmul_flops(program.forward, sizes) == 24 * SBH * H / T
    assert matmul_flops(program.backward, sizes) == 48 * SBH * H / T


def test_full_recompute_repeats_the_forward_pass_with_its_collectives():
    program, sizes = lowered(sequence_parallel=True)
    recomputed = program.checkpointing["full"].recomputed
    assert matmul_flops(recomputed, sizes) == 24 * SBH * H / T
    assert kinds(recomputed, "tp") == {"all_gather": 2, "reduce_scatter": 2}


def test_torchtitans_selective_policy_repeats_the_key_output_and_up_projections():
    policy = "layer but attention and every second matmul"
    program, sizes = lowered("llama-3.1-8b", tp=1, merges_projections=False, selective=policy)
    recomputed = program.checkpointing["selective"].recomputed
    assert matmul_flops(recomputed, sizes) == 2 * S * B * 4096 * (1024 + 4096 + 14336)
    assert not [step for step in recomputed if getattr(step, "part", "") == "attention"]


def test_kv_heads_are_copied_when_ranks_outnumber_them():
    program, sizes = lowered("llama-3.1-70b", tp=16)
    keys = [each for each in program.weight_gradients if "kv_heads" in each.value.dims]
    assert [sizes.elements(each.shape) for each in keys] == [8192 * 128] * 2


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_norm_gradients_are_partial_over_tp_only_under_sequence_parallelism(sequence_parallel):
    program, _ = lowered("llama-3.1-8b", sequence_parallel=sequence_parallel)
    for gradient in program.weight_gradients:
        extra = {"tp"} if sequence_parallel and gradient.value.name == "norm" else set()
        assert set(gradient.partial) == {"dp", "cp"} | extra


def test_rule_tables_are_complete():
    assert set(shard.RULES) == set(kernels.RULES) == set(get_args(Kind))
    assert set(recompute.POLICIES) == set(get_args(RecomputePolicy))

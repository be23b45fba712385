"""The kernels of a step, priced once over a grid of sizes. The scheduler then only looks them up."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

import numpy as np

from flopcast.base.num import Array, maximum
from flopcast.cost.attention import rope_and_cache_write
from flopcast.cost.groups import group_of
from flopcast.cost.pricing import KernelPricer
from flopcast.cost.rows import Row, collective_row
from flopcast.cost.sizes import Sizes
from flopcast.lower.placement import scratch, unsplit
from flopcast.lower.program import Collective, FlashAttention, Kernel, Matmul, Step
from flopcast.workloads.serving.moe import cast_before_dispatch, exchange_s, expert_sizes, exposed_s, is_exchange
from flopcast.workloads.serving.parts import PARTS, ROW, TIMED_PARTS, is_routed, split
from flopcast.workloads.serving.replica import Replica

COUNTS = np.array(sorted({1.0, *(each * 2.0**power for each in (2, 3) for power in range(17))}))  # tokens or requests
CONTEXTS = 2.0 ** np.arange(5, 23)
PROMPTS = np.concatenate(([0.0], 2.0 ** np.arange(4, 26.1, 0.25)))
MANY_PROMPTS = 1024.0  # enough to fill any GPU
Counted = list[tuple[Step, float]]  # steps, and how many times each runs
S = TypeVar("S", bound=Step)


class Work(NamedTuple):
    """Arrays [part, size], each along the one size of a step that it depends on."""

    tokens: Array  # of the busiest micro-batch
    routed: Array  # the tokens that share an MoE layer's experts
    requests: Array
    prompt_tokens: Array  # scans, encoders, and what a prompt's attention loses when it is too short to fill the GPU
    prompt_s: Array  # attention to one whole prompt among many, over PROMPTS. A chunk takes the difference.
    decode: Array  # [part, requests, context]


def price_work(replica: Replica, alike: Replica | None = None) -> Work:
    """`alike` has `Degrees.outside_experts` of this one's split. Replicas that name the same one share its prices."""
    work = Work(*(table.copy() for table in _outside_experts(alike or replica)))
    for table, steps in zip((work.tokens, work.requests), _by_tokens_and_requests(replica), strict=True):
        table += _parts(replica, replica.sizes(COUNTS), _only(Collective, steps))
    routed, exchanges_s = _routed_parts(replica, [each for each in _layer_steps(replica) if is_routed(each[0])])
    work = _with_exchanges(replica, work._replace(routed=routed), exchanges_s)
    return _with_draft(replica, work) if replica.draft.tokens else work


@lru_cache(maxsize=16)
def _outside_experts(replica: Replica) -> Work:
    """The kernels that do not depend on how the experts are split."""
    steps, sizes = _layer_steps(replica), replica.sizes(COUNTS)
    tokens, requests = (_parts(replica, sizes, _only(Kernel, each)) for each in _by_tokens_and_requests(replica))
    scans = [(step, count) for step, count in steps if _mixes(step) and not isinstance(step, FlashAttention)]
    prompts = _parts(replica, sizes, scans)
    prompt_s, prompts[ROW["prompt_attention"]] = _prefill_attention_s(replica, _only(FlashAttention, steps))
    for encoding in _encoder_parts(replica, [(step, count) for step, count in steps if _projects_source(step)]):
        tokens[ROW["kernels"]] += encoding[ROW["kernels"]]  # the host's launches are read from that table
        prompts[: len(TIMED_PARTS)] += encoding[: len(TIMED_PARTS)]
    return Work(tokens, np.zeros_like(tokens), requests, prompts, prompt_s, _decode_parts(replica))


def _layer_steps(replica: Replica) -> Counted:
    return [
        (step, count * _unevenness(replica))
        for program, count in replica.layers()
        for step in _with_sums_joined(cast_before_dispatch(program.steps))
    ]


def _unevenness(replica: Replica) -> float:
    """Every batch moves at the pace of the longest stage."""
    layers, pp = len(replica.model.layers), replica.degrees.pp
    return -(-layers // pp) * pp / layers


def _by_tokens_and_requests(replica: Replica) -> tuple[Counted, Counted]:
    """Outside attention and the experts: the steps whose work follows a step's tokens, and its requests."""
    (embedding, *_, head), generates = replica.programs, replica.model.generates
    own = [
        (step, count)
        for step, count in _layer_steps(replica)
        if not (is_routed(step) or _mixes(step) or _projects_source(step))
    ]
    own += [(step, 1) for step in embedding.steps + (() if generates else head.steps)]
    stream = scratch("activations", unsplit(replica.model.blocks[0].output.dims))
    own.append((Collective("send_recv", "pp", stream), replica.degrees.pp - 1))
    return own, [(step, 1) for step in head.steps if generates]


def _only(kind: type[S], steps: Counted) -> list[tuple[S, float]]:
    return [(step, count) for step, count in steps if isinstance(step, kind)]


def _routed_parts(replica: Replica, steps: Counted) -> tuple[Array, Array]:
    """The experts' work, and apart from it the time of the dispatches and combines."""
    sizes, exchanges_s = expert_sizes(replica, COUNTS), np.zeros(len(COUNTS))
    parts = _parts(replica, sizes, [(step, count) for step, count in steps if not is_exchange(step)])
    for step, count in steps:
        if isinstance(step, Collective) and is_exchange(step) and replica.degrees.ep > 1:
            exchanges_s += count * exchange_s(replica, sizes, step)
            parts[ROW["kernels"]] += count
    return parts, exchanges_s


def _with_exchanges(replica: Replica, work: Work, exchanges_s: Array) -> Work:
    """Under two-batch overlap each half of a step reads the weights, and computes while the other's tokens travel."""
    if replica.degrees.ep_overlap:
        tokens, routed, exchanges_s = (2 * looked_up(each, COUNTS, COUNTS / 2) for each in (*work[:2], exchanges_s))
        timed, rank_tokens = slice(len(TIMED_PARTS)), COUNTS / replica.degrees.attention_ranks
        beside_s = routed[timed].sum(0) + looked_up(tokens[timed].sum(0), COUNTS, rank_tokens)
        beside_s += _attention_s(replica, work, rank_tokens)
        work = work._replace(tokens=tokens, routed=routed)
        exchanges_s = np.asarray(exposed_s(replica, exchanges_s, beside_s))
    if replica.gathers_tokens:
        work.routed[ROW["link_transfer"]] += exchanges_s
    else:  # an all-to-all waits for the rank with the most tokens to send
        work.tokens[ROW["link_transfer"]] += looked_up(exchanges_s, COUNTS, COUNTS * replica.degrees.attention_ranks)
    return work


def _attention_s(replica: Replica, work: Work, tokens: Array) -> Array:
    """For so many tokens of requests with the mean prompt."""
    prompt = np.array(replica.prefill_tokens)
    if replica.role != "decode":
        return np.asarray(tokens * looked_up(work.prompt_s, PROMPTS, prompt) / prompt)
    decode_s = work.decode[[ROW["decode_attention"], ROW["latent_attention"]]].sum(0)
    return looked_up(looked_up(decode_s, CONTEXTS, prompt), COUNTS, tokens / (1 + replica.draft.tokens))


def _with_draft(replica: Replica, work: Work) -> Work:
    """The draft layers see every token of a step, prompts included, and then one of each request in each further pass.

    Each pass ends in the LM head, which also scores every verified token.
    """
    draft, share = replica.draft, replica.draft.layers / len(replica.model.layers)
    requests = looked_up(work.requests, COUNTS, COUNTS * (1 + draft.tokens))
    if draft.layers:
        layers = work.tokens + looked_up(work.routed, COUNTS, COUNTS * replica.degrees.attention_ranks)
        requests += (draft.tokens - 1) * share * layers + draft.tokens * work.requests
    tokens, routed, prompt_s = ((1 + share) * each for each in (work.tokens, work.routed, work.prompt_s))
    return Work(tokens, routed, requests, work.prompt_tokens, prompt_s, work.decode * (1 + draft.tokens * share))


def looked_up(table: Array, grid: Array, sizes: Array) -> Array:
    """Along the last axis, on straight lines between the points and beyond them."""
    below, share = position(grid, sizes)
    return np.asarray(table[..., below] * (1 - share) + table[..., below + 1] * share)


def position(grid: Array, sizes: Array) -> tuple[Array, Array]:
    below = np.searchsorted(grid[1:-1], sizes)
    return below, (sizes - grid[below]) / (grid[below + 1] - grid[below])


def _with_sums_joined(steps: Iterable[Step]) -> Iterator[Step]:
    """An engine adds a gated shared expert's output to the other experts' first, and so reduces only once."""
    for key, run in groupby(steps, lambda step: isinstance(step, Collective) and (step.kind, step.axis)):
        yield from islice(run, 1 if key == ("all_reduce", "tp") else None)


def _mixes(step: Step) -> bool:
    return isinstance(step, Kernel) and step.part == "attention"


def _projects_source(step: Step) -> bool:
    return isinstance(step, Matmul) and any("source" in each.dims for each in step.moves)


def _encoder_parts(replica: Replica, cross: Counted) -> Iterator[Array]:
    """The towers' work, and the keys and values of cross-attention, over the prompt tokens of a step.

    Each prompt token bears an equal share of its request's. The first stage runs the towers, and so sets the pace.
    """
    requests = COUNTS / replica.prefill_tokens
    whole = np.ceil(requests)
    for blocks, sizes in replica.encoders(whole):
        if np.any(sizes.dims["batch"]):
            steps = [(step, count * replica.degrees.pp) for program, count in blocks for step in program.steps]
            yield _shared(_parts(replica, sizes, steps), requests / whole)
    if cross:
        yield _shared(_parts(replica, replica.sizes(batch=whole), cross), requests / whole)


def _shared(parts: Array, share: Array) -> Array:
    parts[: len(TIMED_PARTS)] *= share
    return parts


def _prefill_attention_s(replica: Replica, kernels: list[tuple[FlashAttention, float]]) -> tuple[Array, Array]:
    """For one prompt among many, over PROMPTS, and how much longer one takes alone, over COUNTS."""
    lengths = np.concatenate((PROMPTS[1:], COUNTS))
    batch = np.where(np.arange(len(lengths)) < len(PROMPTS) - 1, MANY_PROMPTS, 1.0)
    pricer, prompt_s, longer_s = replica.attention_pricer(batch, lengths), np.zeros(len(PROMPTS)), np.zeros(len(COUNTS))
    pricer.price(kernel for kernel, _ in kernels)
    is_latent = "latent attention" in replica.model.traits
    for kernel, count in kernels:
        # Latent attention caches only its small latent, and the model's graph has the kernel that applies its RoPE.
        writing_s = 0.0 if is_latent else rope_and_cache_write(replica.runtime.device, pricer.attention(kernel)).time_s
        each_s = (pricer.rows[kernel].time_s + writing_s) / batch
        among_many_s = np.concatenate(([0.0], each_s[: len(PROMPTS) - 1]))
        alone_s = each_s[len(PROMPTS) - 1 :] - looked_up(among_many_s, PROMPTS, COUNTS)
        prompt_s += count * among_many_s
        longer_s += count * np.minimum.accumulate(maximum(0.0, alone_s))
    return prompt_s, longer_s


def _decode_parts(replica: Replica) -> Array:
    uneven = _unevenness(replica)
    kernels = [(kernel, layers * uneven) for program, layers in replica.layers() for kernel in program.decode]
    pricer = replica.attention_pricer(COUNTS[:, None], CONTEXTS)
    pricer.price(kernel for kernel, _ in kernels)
    parts = _summed(replica, pricer, [(pricer.rows[kernel], count) for kernel, count in kernels], CONTEXTS.shape)
    parts[ROW["kernels"]] = 0  # the host's launches are counted with the prefill kernels that these replace
    return parts


def _parts(replica: Replica, sizes: Sizes, steps: Sequence[tuple[Step, float]]) -> Array:
    """[part, size], for steps that each run so many times."""
    pricer, degrees = replica.pricer(sizes), replica.degrees
    pricer.price(step for step, _ in steps if isinstance(step, Kernel))
    rows = [(pricer.rows[step], count) for step, count in steps if isinstance(step, Kernel)]
    alike: dict[object, tuple[Collective, float]] = {}
    for step, count in steps:
        if isinstance(step, Collective):
            key = step.kind, step.axis, step.buffer.shape, step.buffer.format
            alike[key] = step, count + alike.get(key, (step, 0))[1]
    for step, count in alike.values():
        if (size := degrees.pp if step.axis == "pp" else sizes.degrees.get(step.axis, 1)) > 1:
            group = group_of(replica.cluster, size, {"pp": degrees.tp, "ep": degrees.expert_tp}.get(step.axis, 1))
            rows.append((collective_row(step, sizes, group, replica.runtime.library, "all-to-all"), count))
    return _summed(replica, pricer, rows)


def _summed(replica: Replica, pricer: KernelPricer, rows: list[tuple[Row, float]], more: tuple[int, ...] = ()) -> Array:
    parts = np.zeros((len(PARTS), len(COUNTS), *more))
    for row, count in rows:
        for part, amount in split(row, pricer, replica).items():
            parts[ROW[part]] += count * amount
    return parts

"""The ways to split one replica that a serving search tries."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import divisors
from flopcast.job.schema import MAX_GPUS, Split
from flopcast.workloads.serving.forecast import Fleet
from flopcast.workloads.serving.launch import Refusal, handover_refusals
from flopcast.workloads.serving.replica import Degrees, degrees_of, impossible
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.search.rental import Nodes
from flopcast.workloads.serving.search.trials import SIZE, TOKENS, Candidate

NODE, RACK, MOST_TP, MOST_PP = 8, 72, 16, 16
# Wider replicas have one stage, and whole experts on each GPU.
WIDE_EP = (24, 32, 48, 64, 72, 96, 128, 144, 192, 256, 288, 384, 512, 576)  # with data-parallel attention
MOST_EP_OVER_NICS = 144
WIDE_TP = {32, 64}  # in a domain that is larger than a rack
# Smaller batch limits leave the cache more memory. These are tried in turn where the engine's own do not fit.
LEAN_BATCHES = tuple({TOKENS: tokens, SIZE: size} for tokens, size in ((2048, 128), (512, 16)))


def splits(service: Service, fixed: Split, gpus: int | None, field: str = "plan") -> list[Degrees]:
    """Those that divide the GPUs, whether they fit or not. Of a stage's pipelines, the shallowest comes first."""
    found = [
        degrees
        for degrees in _combinations(service, fixed)
        if not impossible(degrees, service.model)
        and (gpus is None or (gpus == degrees.gpus * fixed.dp if fixed.dp else gpus % degrees.gpus == 0))
    ]
    if not found:
        tp = fixed.tp or (fixed.ep or 1) * (fixed.expert_tp or 1)
        degrees_of(structs.replace(fixed, tp=tp), service.model, Notes(), field)  # it names what is impossible
        raise InputError(
            f"system.gpus: no split of the model fills {gpus} GPUs under this {field}; change one of them."
        )
    nodes = Nodes.of(service)
    if gpus is None and nodes.are_filled_by(min(each.gpus for each in found)):  # or else the plan asks for an odd size
        found = [each for each in found if nodes.are_filled_by(each.gpus)]
        found = [each for each in found if nodes.are_filled_by(each.tp)] or found  # no stage straddles two machines
    refusal = cache(lambda degrees: service.unlaunchable(degrees))
    # That one check stands for all of a stage's pipelines; `Candidate.starts` checks each that is tried.
    if launchable := [each for each in found if not refusal(each if fixed.pp else each._replace(pp=1))]:
        return launchable
    raise InputError(f"{field}: {service.engine.name} cannot launch any plan with these fields: {refusal(found[0])}.")


def prefill_splits(service: Service, decodes: list[list[Degrees]]) -> list[Degrees]:
    """Those that can send their KV cache to one of these."""
    pool, receivers = service.pool("prefill"), [service.pool("decode").replica(own[0]) for own in decodes]

    def refusals(degrees: Degrees) -> list[Refusal | None]:
        return [next(handover_refusals(pool.replica(degrees), each), None) for each in receivers]

    found = splits(pool, service.job.plan.prefill or Split(), None, "plan.prefill")
    if (kept := [each for each in found if None in refusals(each)]) or not (refusal := refusals(found[0])[0]):
        return kept
    raise InputError(f"{refusal.field}: {service.engine.name} cannot launch these pools: {refusal.reason}.")


def _combinations(service: Service, fixed: Split) -> Iterator[Degrees]:
    """tp is part of an NVLink domain, or whole nodes. Past one rack, it is whole racks."""
    domain = int(min(service.cluster(NODE, Notes())[0].tiers[0].gpus, MAX_GPUS))
    node, has_experts = min(NODE, domain), service.model.has_experts
    regrouped = (fixed.ep or 1) * (fixed.expert_tp or 1) if has_experts else 1
    narrow = {regrouped, *range(1, node), *(node << each for each in range(5) if node << each <= MOST_TP)}
    wide_ep = {each for each in WIDE_EP if each <= domain or (each <= MOST_EP_OVER_NICS and each % domain == 0)}
    usual = (False, True) if has_experts else (False,)
    for attention_dp in usual if fixed.attention_dp is None else (fixed.attention_dp,):
        wide_tp = WIDE_TP if domain > RACK else set()
        widths = narrow | (wide_ep if attention_dp else wide_tp)
        for tp in [fixed.tp] if fixed.tp else sorted(each for each in widths if each % regrouped == 0):
            if attention_dp and tp == 1 and fixed.attention_dp is None:
                continue
            is_wide = tp > MOST_TP and not fixed.tp
            most_pp = 1 if is_wide else MOST_PP
            for ep in _eps(fixed, tp, is_wide=is_wide) if has_experts else [fixed.ep or 1]:
                expert_tp = (fixed.expert_tp or max(1, tp // ep)) if has_experts else 1
                for overlap in _overlaps(fixed, dispatches=attention_dp and ep > 1, crosses_nics=ep == tp > domain):
                    for pp in [fixed.pp] if fixed.pp else range(1, most_pp + 1):
                        yield Degrees(tp, pp, ep, expert_tp, attention_dp, overlap)


def _eps(fixed: Split, tp: int, *, is_wide: bool) -> list[int]:
    if fixed.ep:
        return [fixed.ep]
    if fixed.expert_tp:
        return [max(1, tp // fixed.expert_tp)]
    return [tp] if is_wide else divisors(tp)


def _overlaps(fixed: Split, *, dispatches: bool, crosses_nics: bool) -> tuple[bool, ...]:
    """Two batches hide each other's dispatch, which can pay for reading the weights twice only over NICs."""
    if not dispatches:
        return (False,)
    if fixed.ep_overlap is not None:
        return (fixed.ep_overlap,)
    return (False, True) if crosses_nics else (False,)


def startable(candidate: Candidate) -> Candidate | None:
    """As it is, or else under the largest batch limits that fit."""
    if candidate.starts:
        return candidate
    return next((lean for each in LEAN_BATCHES if (lean := leaner(candidate, each)).starts), None)


def leaner(candidate: Candidate, batch: Mapping[str, int]) -> Candidate:
    own, usual = candidate.service.serve, candidate.settings
    lean = {name: min(value, getattr(usual, name)) for name, value in batch.items() if getattr(own, name) is None}
    if TOKENS in lean:
        lean[TOKENS] = max(lean[TOKENS], own.max_batch_size or 0)
    return candidate.with_batch(**lean)


def fitting(service: Service, candidates: list[Degrees]) -> list[list[Degrees]]:
    """For each way to split a stage, its pipelines from the shallowest that fits."""
    stages: dict[Degrees, list[Degrees]] = {}
    for each in candidates:
        stages.setdefault(each._replace(pp=1), []).append(each)

    def fits(degrees: Degrees) -> bool:
        usual = Candidate(service, Fleet(degrees, 1))
        return service.fits(degrees, usual.settings) or service.fits(degrees, leaner(usual, LEAN_BATCHES[-1]).settings)

    kept = (own if fits(own[0]) else own[bisect_left(own, True, 1, key=fits) :] for own in stages.values())
    return [own for own in kept if own]

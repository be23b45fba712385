"""For a load that varies: the replicas that each hour needs, and the cost of a fixed fleet beside an elastic one."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.notes import Notes
from flopcast.base.num import HOUR_S
from flopcast.results.result import Result
from flopcast.workloads.serving.deployment import Outcome
from flopcast.workloads.serving.forecast import load_on
from flopcast.workloads.serving.loads import Load
from flopcast.workloads.serving.search.ranking import Ranking
from flopcast.workloads.serving.search.rental import Nodes, rental_of
from flopcast.workloads.serving.search.trials import Candidate, Trial, Trials

MOST_HOURS = 744
START_S = 600.0  # a judgement: to get a machine, pull the image, load the weights and capture CUDA graphs
ASSUMED = [
    "the elastic fleet knows each hour's load ahead, and changes only on the hour",
    "it keeps the winner's split, batch limits and margin, and at least one replica",
    f"a new replica is paid for {START_S / 60:.0f} minutes before it serves",
    "both fleets pay the same price for a GPU, though reserved ones usually cost less",
]
COLD_CACHES = "each hour starts with empty caches"


class Hour(Result, frozen=True, kw_only=True):
    start_s: float
    requests_per_s: float
    replicas: int  # of the elastic fleet
    prefill_replicas: int | None = None
    gpus: int  # that it rents
    attainment: float | None = None  # the share of the requests that each meet every limit
    fixed_attainment: float | None = None  # the same on the winner


class Hourly(Result, frozen=True, kw_only=True):
    hours: list[Hour]
    fixed_gpus: int  # that the winner rents
    fixed_gpu_hours: float
    elastic_gpu_hours: float
    fixed_usd: float | None = None
    elastic_usd: float | None = None
    assumed: list[str]


class _Period(NamedTuple):
    length_s: float
    rate: float
    trace: Load | None = None  # its part of the job's


def hourly_of(winner: Trial, ranking: Ranking, spare: float, rates: list[float] | None) -> Hourly | None:
    """None unless the job gives `rates`, or a trace of more than an hour."""
    fixed = winner.candidate
    periods = [_Period(HOUR_S, rate) for rate in rates] if rates else list(_periods(fixed.service.load))
    if not periods:
        return None

    def served(period: _Period) -> tuple[Candidate, float | None, float | None]:
        """The elastic fleet, its attainment, and the fixed fleet's."""
        own, share = fixed, period.rate / (fixed.service.load.rate or math.inf)
        if period.trace:
            service = fixed.service.resolved_as(structs.replace(fixed.service.job, serve=fixed.service.serve))
            own, service.load, share = fixed._replace(service=service), period.trace, 1.0
        if not (share and own.service.load.offered_rate):
            return _smallest(fixed), None, None
        trials = Trials(own.service.serve, spare, is_rough=True, share=share)
        is_busiest = not period.trace and share == 1
        elastic = own if is_busiest else ranking.resized(winner, own, trials, may_tune=False) or own
        load = own.service.load.faster(share)._replace(is_sampled=not period.trace)
        attained = cache(
            lambda fleets: _attainment(own._replace(fleet=fleets[0], prefill=fleets[1]), load, trials.limits)
        )
        return elastic, attained(elastic[1:3]), attained(own[1:3])

    by_rate = cache(lambda rate: served(_Period(HOUR_S, rate)))
    fleets, attainments, fixed_attainments = zip(
        *(served(each) if each.trace else by_rate(each.rate) for each in periods), strict=True
    )
    rentals, whole = [rental_of(each) for each in fleets], rental_of(fixed)
    hours = [
        Hour(
            start_s=index * HOUR_S,
            requests_per_s=periods[index].rate,
            replicas=fleet.fleet.replicas,
            prefill_replicas=fleet.prefill and fleet.prefill.replicas,
            gpus=rentals[index].gpus,
            attainment=attainments[index],
            fixed_attainment=fixed_attainments[index],
        )
        for index, fleet in enumerate(fleets)
    ]
    lengths_s = [each.length_s for each in periods]
    return Hourly(
        hours=hours,
        fixed_gpus=whole.gpus,
        fixed_gpu_hours=_paid([whole.gpus] * len(hours), lengths_s),
        elastic_gpu_hours=_paid([each.gpus for each in rentals], lengths_s),
        fixed_usd=whole.usd_per_hour and _paid([whole.usd_per_hour] * len(hours), lengths_s),
        elastic_usd=whole.usd_per_hour and _paid([each.usd_per_hour or 0.0 for each in rentals], lengths_s),
        assumed=[*ASSUMED, COLD_CACHES] if fixed.service.load.trace and fixed.service.load.reuses else ASSUMED,
    )


def _periods(load: Load) -> Iterator[_Period]:
    if load.trace is None or not HOUR_S < (end_s := float(load.trace.arrivals_s[-1])) <= MOST_HOURS * HOUR_S:
        return
    edges_s = np.append(np.arange(0.0, end_s, HOUR_S), np.nextafter(end_s, math.inf))
    counts = np.diff(np.searchsorted(load.trace.arrivals_s, edges_s))
    for start_s, stop_s, count in zip(edges_s[:-1].tolist(), edges_s[1:].tolist(), counts.tolist(), strict=True):
        yield _Period(stop_s - start_s, count / (stop_s - start_s), load.between(start_s, stop_s) if count else None)


def _smallest(candidate: Candidate) -> Candidate:
    for pool, degrees in candidate.pools:
        fewest = min(candidate.fleet_of(pool.role).replicas, Nodes.of(pool).replicas_in_one(degrees.gpus))
        candidate = candidate.with_replicas(pool.role, fewest)
    return candidate


def _attainment(candidate: Candidate, load: Load, limits: dict[str, float]) -> float | None:
    if not limits:
        return None
    deployment = candidate.deployment
    return _share_within(deployment.serve(load_on(deployment, load, Notes())), limits)


def _share_within(outcome: Outcome, limits: dict[str, float]) -> float:
    prompt, quick = (each.times_s <= limits.get(name, math.inf) for name, each in outcome.samples.items())
    if outcome.prompts is not outcome.decodes:  # the two pools' samples are of different requests
        shares = (
            np.average(met, weights=each.weights) for met, each in ((prompt, outcome.ttft), (quick, outcome.tpot))
        )
        return float(math.prod(shares))
    has_tpot = np.concatenate([each.requests.outputs[each.counted] > 1 for each in outcome.decodes])
    prompt[has_tpot] &= quick
    return float(np.average(prompt, weights=outcome.ttft.weights))


def _paid(each_hour: list[float] | list[int], lengths_s: list[float]) -> float:
    """Over all hours, with the time that what an hour adds takes to start."""
    added = np.maximum(0, np.diff(each_hour)).sum()
    return float(np.dot(each_hour, lengths_s) + added * START_S) / HOUR_S

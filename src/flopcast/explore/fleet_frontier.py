"""With no load given: the trade between each user's tokens a second and each GPU's."""

from collections.abc import Iterator

from flopcast.explore.fleet_trials import Trial, Trials, price_of
from flopcast.forecast.result import Result
from flopcast.forecast.service import Service
from flopcast.forecast.serving import Fleet
from flopcast.forecast.serving_load import REQUESTS_PER_CLIENT
from flopcast.forecast.serving_plan import written
from flopcast.job.schema import Plan
from flopcast.notes import Notes
from flopcast.serving.replica import Degrees

REFINEMENTS = 4  # halvings of the gap between the last concurrency that meets the limits and the first that does not
LEAST_GAIN = 1.02  # of a doubling: beyond it a replica is saturated


class FrontierPoint(Result, frozen=True, kw_only=True):
    gpu_name: str
    plan: Plan
    concurrency: int
    tokens_per_s_per_user: float
    tokens_per_s_per_gpu: float
    usd_per_million_tokens: float | None = None


def busiest(trials: Trials, service: Service, candidates: list[Degrees], *_: object) -> Iterator[Trial]:
    """For each split, the closed loop with the most throughput that meets the limits."""
    for degrees in candidates:
        fleet = Fleet(degrees, service.job.plan.dp or (service.job.system.gpus or degrees.gpus) // degrees.gpus)

        def attempt(each: int, fleet: Fleet = fleet) -> Trial:
            clients = each * fleet.replicas
            return trials.run(service.with_clients(clients, REQUESTS_PER_CLIENT * clients), fleet)

        full = service.server(degrees, service.settings(1, Notes())).full_batch
        best, passing, failing = None, 0, 0
        while passing < full and not failing:
            clients = min(full, 2 * passing or 1)
            if not (trial := attempt(clients)).passes:
                failing = clients
            elif best and clients > 4 * degrees.lanes and trial.tokens_per_s < LEAST_GAIN * best.tokens_per_s:
                break
            else:
                best, passing = trial, clients
        for _refinement in range(REFINEMENTS):
            if failing - passing > 1:
                trial = attempt(clients := (passing + failing) // 2)
                best, passing, failing = (trial, clients, failing) if trial.passes else (best, passing, clients)
        if best:
            yield best


def frontier_of(trials: list[Trial]) -> list[FrontierPoint]:
    """The deployments that meet the limits and that no other beats on both speed and cost, quickest first."""
    points, cheapest = [], float("inf")
    for trial in sorted((each for each in trials if each.passes and each.tpot_s), key=lambda each: each.tpot_s):
        if trial.cost[0] < cheapest:
            service, cheapest = trial.service, trial.cost[0]
            dollars = trial.gpus * price_of(service) / 3600 / trial.tokens_per_s * 1e6
            point = FrontierPoint(
                gpu_name=service.chip.name,
                plan=Plan(**written(*trial.fleet, service.model)),
                concurrency=service.load.clients or 1,
                tokens_per_s_per_user=1 / trial.tpot_s,
                tokens_per_s_per_gpu=trial.tokens_per_s / trial.gpus,
                usd_per_million_tokens=dollars if service.job.system.usd_per_gpu_hour else None,
            )
            points.append(point)
    return points

"""The figures of a serving forecast that come from its simulation."""

import numpy as np

from flopcast.base.notes import Notes
from flopcast.base.num import GIB, HOUR_S, KWH_J
from flopcast.cost.experts import experts_touched
from flopcast.job.facility import per_megawatt, pue_of
from flopcast.workloads.serving.accounts import Accounts, decode_rates, kv_traffic_bytes
from flopcast.workloads.serving.deployment import Deployment, Outcome
from flopcast.workloads.serving.evidence import Spread, spreads_of
from flopcast.workloads.serving.loads import Load
from flopcast.workloads.serving.pool import hit_rates
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import DecodeRate, DeploymentFigures, PrefillPool, ServingPrediction, TracePeak
from flopcast.workloads.serving.reuse import compared_routers, note_caching

NEARLY_FULL = 0.9  # of the highest rate


def key_of(metric: str, statistic: str) -> str:
    return f"{metric}_s" if statistic == "mean" else f"{metric}_{statistic}_s"


def seconds(time_s: float) -> str:
    if time_s < 1:
        return f"{1000 * time_s:.3g} ms"
    return f"{time_s:,.0f} s" if time_s >= 100 else f"{time_s:.3g} s"


def reached_by(result: ServingPrediction) -> dict[str, float]:
    """What the job's limits are held against, by their fields."""
    statistic = (result.job.serve and result.job.serve.limits_on) or "mean"
    return {
        f"max_{name}_s": max(getattr(result, key_of(name, statistic)), getattr(result.peak, f"{name}_s", 0.0))
        for name in ("ttft", "tpot")
    }


def simulated_prediction(
    figures: DeploymentFigures, service: Service, deployment: Deployment, load: Load, outcome: Outcome, notes: Notes
) -> ServingPrediction:
    ttft, tpot, tokens_per_s = outcome.ttft.statistic, outcome.tpot.statistic, outcome.tokens_per_s
    ttft_s, tpot_s, requests_per_s = ttft("mean"), tpot("mean"), tokens_per_s / _mean_output_tokens(outcome)
    speed_spread, ttft_spread = spreads_of(service, deployment, notes)
    overloaded, most_per_s = _capacity(deployment, load, notes)
    _warn_of_missed_limits(service, outcome, notes)
    # Under its capacity, a deployment delivers what is asked of it, however fast it is.
    rate_spread = Spread() if load.offered_rate and not overloaded else speed_spread
    accounts = Accounts(deployment, outcome)
    phase_j, busy_s = _phase_j(service, accounts, notes), sum(accounts.cause_s.values())
    energy_j = sum(phase_j.values()) if phase_j else None
    hourly = service.usd_per_hour(deployment.pool.gpus, deployment.gpus - deployment.pool.gpus)
    carbon, (on_gpu, on_host) = service.job.system.carbon_g_per_kwh, hit_rates(outcome.prompts)
    note_caching(service, deployment, load, on_gpu + on_host, notes)
    return ServingPrediction(
        **figures,
        overloaded=overloaded,
        ttft_s=ttft_s,
        ttft_p50_s=ttft("p50"),
        ttft_p90_s=ttft("p90"),
        ttft_p95_s=ttft("p95"),
        ttft_p99_s=ttft("p99"),
        ttft_range_s=ttft_spread.of_time(ttft_s),
        tpot_s=tpot_s,
        tpot_p50_s=tpot("p50"),
        tpot_p90_s=tpot("p90"),
        tpot_p95_s=tpot("p95"),
        tpot_p99_s=tpot("p99"),
        tpot_range_s=speed_spread.of_time(tpot_s),
        latency_s=outcome.latency_s,
        output_tokens_per_s=tokens_per_s,
        output_tokens_per_s_range=rate_spread.of_rate(tokens_per_s),
        tokens_per_s_per_user=1 / tpot_s if tpot_s else None,
        tokens_per_s_per_gpu=tokens_per_s / deployment.gpus,
        tokens_per_s_per_mw=per_megawatt(tokens_per_s / deployment.gpus, service.job.system, service.chip.power_w),
        requests_per_s=requests_per_s,
        max_requests_per_s=most_per_s,
        peak=_peak(load, outcome, service.serve.limits_on or "mean"),
        in_flight=requests_per_s * outcome.latency_s,
        evictions_per_request=_preemptions_per_request(outcome),
        experts_touched=_experts_touched(deployment, outcome),
        prefix_hit_rate=service.serve.prefix_hit_rate or on_gpu + on_host,
        tier_hit_rates={"gpu": on_gpu, "host": on_host} if load.reuses else None,
        routers=compared_routers(deployment, load, outcome),
        energy_j_per_token=energy_j,
        carbon_kg_per_million_tokens=None if carbon is None or not energy_j else energy_j / KWH_J * carbon * 1e3,
        usd_per_million_tokens=None if hourly is None else hourly / HOUR_S / tokens_per_s * 1e6,
        usd_per_hour=hourly,
        phase_gpu_s_per_token=accounts.phase_s,
        phase_j_per_token=phase_j,
        time_shares={cause: time_s / busy_s for cause, time_s in accounts.cause_s.items()},
        decode_rates=[
            DecodeRate(context=context, tokens_per_s_per_user=each, tokens_per_s=total)
            for context, each, total in decode_rates(deployment, outcome)
        ],
        kv_traffic_bytes=kv_traffic_bytes(deployment, outcome),
        prefill_pool=_prefill_pool(deployment, load),
        assumed=notes.assumed,
        warnings=notes.warnings,
    )


def _mean_output_tokens(outcome: Outcome) -> float:
    outputs = [each.requests.outputs.mean() for each in outcome.decodes]  # some may have been cut
    return float(np.average(outputs, weights=[each.copies * len(each.requests.outputs) for each in outcome.decodes]))


def _warn_of_missed_limits(service: Service, outcome: Outcome, notes: Notes) -> None:
    statistic = service.serve.limits_on or "mean"
    for name, reached_s in outcome.reached(statistic).items():
        if reached_s > (getattr(service.serve, name) or reached_s):
            when = " at the trace's peak" if reached_s > outcome.samples[name].statistic(statistic) else ""
            notes.warn(f"This deployment misses serve.{name}: its {statistic} is {seconds(reached_s)}{when}.")


def _peak(load: Load, outcome: Outcome, statistic: str) -> TracePeak | None:
    if not (load.peak_s and load.peak_rate):
        return None
    (start_s, end_s), (ttft_s, tpot_s) = load.peak_s, (each.statistic(statistic) for each in outcome.at_peak.values())
    return TracePeak(start_s=start_s, end_s=end_s, requests_per_s=load.peak_rate, ttft_s=ttft_s, tpot_s=tpot_s)


def _capacity(deployment: Deployment, load: Load, notes: Notes) -> tuple[bool, float | None]:
    """Whether the load is too much and, if it is open, the most requests a second that can be served."""
    rate, (server, replicas) = load.peak_rate, deployment.pool
    most = deployment.max_rate(load) if rate else None
    overloaded = bool(rate and most and rate >= most)
    if rate and most and rate > NEARLY_FULL * most:
        when = " at the trace's peak" if load.peak else ""
        load_text = f"{rate:.3g} requests a second arrive{when}, and at most {most:.3g} can be served"
        if overloaded:
            notes.warn(f"Overloaded: {load_text}. The queue grows for as long as that lasts, and TTFT with it.")
        else:
            notes.warn(f"Close to overload: {load_text}, so a small error in speed would change TTFT greatly.")
    if (clients := -(-(load.clients or 0) // replicas)) > server.most_running and not load.sessions.think_s:
        notes.warn(f"A replica has room for {server.most_running:,} requests, and gets {clients:,}: some will wait.")
    return overloaded, most


def _preemptions_per_request(outcome: Outcome) -> float:
    runs = outcome.decodes
    return sum(each.run.preemptions for each in runs) / sum(len(each.requests.prompts) for each in runs)


def _experts_touched(deployment: Deployment, outcome: Outcome) -> float | None:
    """In each layer of a plain decode step."""
    replica, steps = deployment.pool.server.replica, outcome.decodes[0].run.steps
    weights, sizes = np.where(steps.prompt_tokens == 0, outcome.decodes[0].repeats, 0.0), replica.model.sizes
    if not replica.model.has_experts or not weights.any():
        return None
    touched = experts_touched(steps.routed, sizes["expert"], sizes["top_k"], replica.expert_skew)
    return float(np.average(touched, weights=weights))


def _phase_j(service: Service, accounts: Accounts, notes: Notes) -> dict[str, float] | None:
    """For each output token, with the facility's share."""
    if (joules := accounts.phase_j()) is None:
        field, chip = (
            ("plan.prefill", service.pool("prefill").chip) if service.chip.power_w else ("system", service.chip)
        )
        notes.warn(f"No power figure is known for {chip.name}, so no energy: give {field}.gpu.power_w.")
        return None
    pue = pue_of(service.job.system, notes)
    return {phase: pue * each for phase, each in joules.items()}


def _prefill_pool(deployment: Deployment, load: Load) -> PrefillPool | None:
    if (pool := deployment.prefill) is None:
        return None
    return PrefillPool(
        gpus=pool.gpus,
        weights_gib=pool.server.memory.weights_bytes / GIB,
        transfer_s=float(deployment.transfer_s(np.array([load.lengths.prompt]))[0]),
        best_ratio=deployment.pool.server.max_rate / pool.server.max_rate,
    )

"""How far a serving forecast can be trusted, given what its engine has been measured on."""

from flopcast.forecast.evidence import UNMEASURED_FEATURE_FACTOR, own_runs, widened_for
from flopcast.forecast.service import Service
from flopcast.notes import Notes
from flopcast.serving.deployment import Deployment


def features(service: Service, deployment: Deployment) -> list[str]:
    """The choices of a job that bring a mechanism of their own into play."""
    degrees, serve = deployment.pool.server.replica.degrees, service.serve
    used = {
        **dict.fromkeys(service.model.traits(), True),
        "pp": degrees.pp > 1,
        "tp across nodes": degrees.tp > deployment.cluster.tiers[0].gpus,
        "attention_dp": degrees.attention_dp,
        "speculative decoding": bool(serve.draft_tokens),
        "a prefix cache": bool(serve.prefix_hit_rate),
        "a prefill pool": deployment.prefill is not None,
    }
    return [name for name, is_used in used.items() if is_used]


def errors_of(service: Service, deployment: Deployment, notes: Notes) -> tuple[float, float]:
    """The shares by which TPOT or throughput, and TTFT, may be off in four runs of five."""
    engine, chip, evidence = service.engine, service.chip, service.engine.evidence
    own, used = own_runs(service.calibration, engine.name, chip), features(service, deployment)
    error, uncovered = evidence.speed_error, []
    if own and {*used} <= {*own.features}:
        error = own.error
        notes.assume("ranges", f"from the calibration's {own.runs} run{'s' * (own.runs > 1)}")
    elif own:  # the calibration says little about what its runs did not use
        error = max(error, own.error)
    if new := [each for each in used if each not in {*evidence.features, *(own.features if own else ())}]:
        error *= UNMEASURED_FEATURE_FACTOR
        uncovered.append(f" with {' or '.join(new)}")
    if not own:
        error, other_chip = widened_for(chip, evidence.architectures, error)
        uncovered += other_chip
    if uncovered:
        notes.warn(f"No measured run covers {engine.name}{', or'.join(uncovered)}, so the times have wider ranges.")
    return error, evidence.ttft_error + error - evidence.speed_error

"""How far a serving forecast can be trusted, given what its engine has been measured on."""

import math

from flopcast.forecast.evidence import UNMEASURED_FEATURE_FACTOR, UNTIMED_CHIP_ERROR, general_error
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
    error, covered, uncovered = evidence.speed_error, {*evidence.features}, []
    covers = service.calibration.covers if service.calibration else []
    if own := next((each for each in covers if (each.software, each.gpu) == (engine.name, chip.name)), None):
        error, covered = own.error, covered | {*own.features}
        notes.assume("ranges", f"from the calibration's {own.runs} run{'s' * (own.runs > 1)}")
    if new := [each for each in features(service, deployment) if each not in covered]:
        error *= UNMEASURED_FEATURE_FACTOR
        uncovered.append(f" with {' or '.join(new)}")
    if not own and not (chip.is_listed and chip.architecture.name in evidence.architectures):
        is_timed = chip.is_listed and chip.architecture.is_timed
        error = math.hypot(error, general_error("other_gpu_error") if is_timed else UNTIMED_CHIP_ERROR)
        uncovered.append(f" on {f'{chip.architecture.name} chips' if chip.is_listed else chip.name}")
    if uncovered:
        notes.warn(f"No measured run covers {engine.name}{', or'.join(uncovered)}, so the times have wider ranges.")
    return error, evidence.ttft_error + error - evidence.speed_error

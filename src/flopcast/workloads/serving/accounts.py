"""Where a run's time, energy and KV cache traffic went."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from flopcast.base.num import Array
from flopcast.cost.energy import Activity, energy_j
from flopcast.hardware.chip import Chip
from flopcast.workloads.serving.deployment import Deployment, Outcome
from flopcast.workloads.serving.memory import kv_cache_size
from flopcast.workloads.serving.parts import ROW
from flopcast.workloads.serving.pool import Served, Server, hit_rates
from flopcast.workloads.serving.replica import Degrees
from flopcast.workloads.serving.steps import Steps

# What a report calls each of the parts that kernels take. The rest of a step is the host's.
CAUSES = {
    "weight_reads": ("weight_reads", "tile_waits", "expert_reads"),
    "products": ("products", "expert_products"),
    "decode_attention": ("decode_attention", "latent_attention", "scores"),
    "prompt_attention": ("prompt_attention",),
    "small_kernels": ("floors", "pointwise", "expert_layers"),
    "communication": ("link_latency", "link_transfer"),
}
ROWS_AT_ONCE = 2**15
_MULTIPLYING = ("products", "expert_products", "prompt_attention")
_WAITING = ("floors", "expert_layers")  # most SMs rest while small kernels start and end
_READING = ("weight_reads", "expert_reads", "pointwise", "decode_attention", "latent_attention")


class Accounts:
    """For each output token: GPU-seconds by phase and by cause, and joules by phase."""

    def __init__(self, deployment: Deployment, outcome: Outcome) -> None:
        self.phase_s: dict[str, float] = dict.fromkeys(("prefill", "mixed", "decode", "idle"), 0.0)
        self.cause_s: dict[str, float] = defaultdict(float)
        self._activities: list[tuple[Chip, str, float, Activity]] = []  # a phase, its time, and what the GPU does in it
        for pool, runs in zip(deployment.pools, (outcome.prompts, outcome.decodes), strict=False):
            tokens = sum(each.copies * float(each.requests.outputs[each.counted].sum()) for each in runs)
            # A sample's load may be a little under the job's, yet no GPU is busy for more than all of its time.
            busy_s = sum(each.copies * float(each.run.steps.each_s @ each.repeats) for each in runs)
            tokens = max(tokens, busy_s / pool.replicas * outcome.tokens_per_s)
            earlier_s = sum(self.phase_s.values())
            for each in runs:
                self._add(pool.server, each, each.copies * pool.server.replica.degrees.gpus / tokens)
            idle_s = max(0.0, pool.gpus / outcome.tokens_per_s - (sum(self.phase_s.values()) - earlier_s))
            self.phase_s["idle"] += idle_s
            self._activities.append((pool.server.replica.cluster.chip, "idle", idle_s, Activity()))

    def phase_j(self, calibrated: Chip | None = None) -> dict[str, float] | None:
        """On each pool's own GPUs, or on a chip with other constants of power."""
        joules = dict.fromkeys(self.phase_s, 0.0)
        for chip, phase, time_s, activity in self._activities:
            if (causes_j := energy_j(calibrated or chip, time_s, activity)) is None:
                return None
            joules[phase] += sum(causes_j.values())
        return joules

    def _add(self, server: Server, served: Served, scale: float) -> None:
        steps, repeats = served.run.steps, served.repeats * scale
        counts = {phase: np.where(rows, repeats, 0.0) for phase, rows in phases_of(steps)}
        all_s, *phases_s = _summed_parts(server, steps, [repeats, *(each * steps.fill for each in counts.values())])
        for phase, busy_s in zip(counts, phases_s, strict=True):
            time_s = float(steps.each_s @ counts[phase])
            self.phase_s[phase] += time_s
            running_s = max(0.0, time_s - _total(server.timer.weights * busy_s, _WAITING))
            units_s = (_total(busy_s, names) for names in (_MULTIPLYING, _READING, ("link_transfer",)))
            self._activities.append((server.replica.cluster.chip, phase, time_s, Activity(running_s, *units_s)))
        spent_s = server.timer.weights * all_s
        for cause, names in CAUSES.items():
            self.cause_s[cause] += _total(spent_s, names)
        self.cause_s["host"] += max(0.0, float(steps.each_s @ repeats - spent_s.sum()))


def _summed_parts(server: Server, steps: Steps, weights: list[Array]) -> Array:
    """[weighting, part], over the log's rows. The parts of a long log would take gigabytes at once."""
    total = np.zeros((len(weights), len(ROW)))
    for start in range(0, len(steps.end_s), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        parts = server.timer.parts(Steps(*(column[rows] for column in steps)))
        total += [parts @ each[rows] for each in weights]
    return total


def phases_of(steps: Steps) -> Iterator[tuple[str, Array]]:
    yield "prefill", steps.decodes == 0
    yield "mixed", (steps.decodes > 0) & (steps.prompt_tokens > 0)
    yield "decode", steps.prompt_tokens == 0


def _total(parts: Array, names: tuple[str, ...]) -> float:
    return float(sum(parts[ROW[name]] for name in names))


def kv_traffic_bytes(deployment: Deployment, outcome: Outcome) -> dict[str, float]:
    """Of the mean request, counting one copy of its cache."""
    server = deployment.pool.server
    whole = replace(server.replica, degrees=Degrees())
    request = kv_cache_size(whole, whole.layers())
    prompts, outputs = (np.concatenate([each.requests[column] for each in outcome.decodes]) for column in (0, 1))
    token_bytes, steps = request.full_bytes + request.windowed_bytes, outputs - 1

    def keys_read(window: float) -> Array:
        """Step t sees the prompt and t more tokens."""
        growing = np.clip(window - prompts, 0, steps)
        return np.asarray(growing * (prompts + (growing + 1) / 2) + (steps - growing) * window)

    reads = request.full_bytes * keys_read((prompts + outputs).max()) + request.windowed_bytes * keys_read(
        request.window
    )
    rewritten_bytes = request.state_bytes if not server.replica.model.spec.is_transcriber else 0.0
    traffic = {
        "prefill_writes": token_bytes * prompts * (1 - sum(hit_rates(outcome.prompts))) + request.state_bytes,
        "decode_writes": (token_bytes + rewritten_bytes) * steps,
        "decode_reads": (reads + request.state_bytes * steps) / server.replica.draft.gain,
        **({"transfer": request.bytes(prompts)} if deployment.prefill else {}),
    }
    return {name: float(each.mean()) for name, each in traffic.items()}


def decode_rates(deployment: Deployment, outcome: Outcome) -> Iterator[tuple[int, float, float]]:
    """At the start, middle and end of the mean request: its context, and its and all tokens a second.

    They are those of plain decode steps at the run's mean batch.
    """
    (server, replicas), served = deployment.pool, outcome.decodes[0]
    steps, replica = served.run.steps, server.replica
    if (weights := np.where(steps.decodes > 0, served.repeats, 0.0)).any():
        batch, micro_batches = float(np.average(steps.decodes, weights=weights)), replica.degrees.micro_batches
        running = batch * micro_batches * float(np.average(steps.fill, weights=weights)) if micro_batches > 1 else batch
        tokens, routed, _ = server.policy.step_tokens(batch, running)
        for share in (0, 0.5, 1):
            context = round(served.requests.prompts.mean() + max(1, share * served.requests.outputs.mean()))
            rate = replica.draft.gain / server.timer.time_s(tokens, routed, batch, batch, context)
            yield context, rate, rate * running * min(replicas, sum(each.copies for each in outcome.decodes))

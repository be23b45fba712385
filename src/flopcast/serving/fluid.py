"""A replica's load as a steady flow, which sets a simulation's length and tells a search where to look."""

from typing import NamedTuple

import numpy as np

from flopcast.serving.loads import Lengths
from flopcast.serving.runs import Policy
from flopcast.serving.steps import StepTimer

BATCHES_TRIED = 50


class Flow(NamedTuple):
    batch: float
    tpot_s: float
    rate: float  # requests a second


def flows(timer: StepTimer, policy: Policy, lengths: Lengths, most_batch: int) -> list[Flow]:
    """For batches from 1 up. Prompts are spread over all steps or bunched into full ones, whichever is quicker."""
    lanes, gain, width = policy.degrees.lanes, policy.draft.gain, 1 + policy.draft.tokens
    steps, context = max(1.0, (lengths.output - 1) / gain), lengths.prompt + lengths.output / 2
    cached = lengths.prompt * (1 if policy.prefilled else policy.prefix_hit_rate)
    attention_s = timer.costs.prompt_attention_ratio * (timer.prompt_s(lengths.prompt) - timer.prompt_s(cached))

    def step_s(batch: float, prompt_tokens: float) -> float:
        decodes = max(1.0, batch / lanes)
        tokens = decodes * width + prompt_tokens
        routed = max(tokens, (batch * width + prompt_tokens * lanes) / policy.degrees.pp)
        return timer.time_s(tokens, routed, decodes, decodes, context)

    found = []
    for batch in np.geomspace(1, most_batch, BATCHES_TRIED).tolist():
        arrivals = batch / lanes / steps  # in each lane and step
        spread = arrivals * (lengths.prompt - cached)
        plain_s, full = step_s(batch, 0), max(spread, min(policy.batch_tokens, batch * lengths.prompt))
        bunched_s = plain_s + (step_s(batch, full) - plain_s) * spread / full
        each_s = min(step_s(batch, spread), bunched_s) + arrivals * attention_s
        found.append(Flow(batch, each_s / gain, batch / steps / each_s))
    return found

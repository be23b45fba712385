"""Ranking the faults that could explain a log's step times."""

from collections.abc import Mapping

import numpy as np

from flopcast.calibration.diagnosis.faults import (
    FAULTS,
    Cause,
    cause_of,
    crosses_domains,
    is_nearly_full,
    slowdowns_under,
)
from flopcast.calibration.diagnosis.pace import Pace
from flopcast.workloads.training.result import Prediction

# These are judgements.
SPREAD = 0.2  # of a faulty step time about its price, in logarithms: about the forecast's own error
SIGN_ODDS, HINT_ODDS = 100, 5  # how many times as likely a line of the log makes a fault
IN_DOMAIN_ODDS = 0.25  # the links inside a node fail less often than those between nodes
LEAST_ODDS = 0.05  # relative to the likeliest cause; one that is less likely is not listed
LEAST_SHARE = 0.25  # of the gap; a fault that cannot explain this much is not listed


def suspects(
    forecast: Prediction, pace: Pace, healthy_s: float, signs: Mapping[str, str], hints: Mapping[str, str]
) -> list[Cause]:
    """Each could explain the gap from `healthy_s` alone, so their seconds do not add up.

    A fault's odds are those of its pattern, times the chance that it gives a slowdown of this size.
    """
    slowdown, gap_s, ranked = pace.faulty_s / healthy_s, pace.faulty_s - healthy_s, []
    said = {**hints, **signs}
    for name, fault in FAULTS.items():
        odds = fault.odds.get(pace.pattern, 0)
        if name in said:
            odds = max(odds, 1) * (SIGN_ODDS if name in signs else HINT_ODDS)
        elif not odds or (name == "memory_pressure" and not is_nearly_full(forecast)):
            continue
        if name == "memory_pressure" and not forecast.fits:  # the run is at the very limit, since it runs
            odds *= HINT_ODDS
        if name == "network" and not crosses_domains(forecast.job):
            odds *= IN_DOMAIN_ODDS
        priced = slowdowns_under(fault, forecast)
        stated = [slowdown] if name in signs else []  # a fault that the log states counts, even without a price
        if not (ratios := np.array([*priced.values(), *fault.slowdowns] or stated)).size:
            continue
        seconds = min(gap_s, (ratios.max() - 1) * healthy_s) if priced else gap_s
        if seconds < LEAST_SHARE * gap_s and name not in signs:
            continue
        misses = np.log(np.geomspace(ratios.min(), ratios.max()) / slowdown) / SPREAD  # any severity in between
        odds *= np.mean((1 + misses**2 / 4) ** -2.5)  # Student's t, since a fault may be worse than any that is priced
        evidence = [f"The log says `{said[name]}`."] if name in said else []
        if priced:
            nearest = list(priced)[int(abs(np.log(ratios / slowdown)).argmin())]
            evidence.append(f"With {nearest}, a step would take {priced[nearest] * healthy_s:.3g} s.")
        elif name == "memory_pressure":
            evidence.append(f"The job needs {forecast.needed_gib:.3g} of {forecast.usable_memory_gib:.3g} GiB.")
        ranked.append((odds, cause_of(name, float(seconds), " ".join(evidence) or "It can add any time to a step.")))
    ranked.sort(key=lambda pair: -pair[0])
    return [cause for odds, cause in ranked if odds >= LEAST_ODDS * ranked[0][0]]

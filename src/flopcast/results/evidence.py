"""How a forecast's range of error widens for each thing that no measured run covers."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from flopcast.base.bundled import bundled
from flopcast.base.notes import Notes
from flopcast.hardware.chip import Chip
from flopcast.job.calibration import Calibration, Coverage

# These are judgements, since there is no measurement to take them from.
UNTIMED_CHIP_ERROR = 0.35
OTHER_GPU_ERROR = 0.07  # on a timed chip of a generation that the software was never measured on
ERROR_PER_DOUBLING = 0.02  # of the GPUs, beyond the largest measured run
BINNING = 1.2  # the factor by which the rates of one design differ, from clocks, power limits and memory grades
NEW_CHIP = 3.0  # from this factor on, a changed chip counts as one without kernel timings


def general_error(name: str) -> float:
    return float(bundled("software/evidence.toml")["evidence"][name])


def note_thin_constants(workload: str, tags: set[str], notes: Notes) -> None:
    """Names the constants that move a job with these tags, and that one model or one source of runs has set."""
    names = defaultdict(list)
    for name, constant in bundled("software/evidence.toml")["thin"][workload].items():
        if tags.issuperset(constant["moves"]):
            names[constant["runs"]].append(name)
    for runs, own in names.items():
        notes.assume(f"fitted to runs {runs} alone", ", ".join(own))


def own_runs(calibration: Calibration | None, software: str, chip: Chip) -> Coverage | None:
    covers = calibration.covers if calibration else []
    return next((coverage for coverage in covers if (coverage.software, coverage.gpu) == (software, chip.name)), None)


class MeasuredRuns(NamedTuple):
    """What the runs behind a stack or an engine cover, and the user's own runs of it on this chip."""

    software: str
    features: Collection[str]
    architectures: Collection[str]
    own: Coverage | None
    most_gpus: int = 0
    is_fitted: bool = True  # false for a profile that no published run stands behind
    feature_factor: float = 2.0  # on the error, for a feature that no run used
    routine: Collection[str] = ()  # features that all jobs of a kind have, so that a warning would be no news

    def calibrated_error(self, used: Collection[str], ranges: str, notes: Notes, gpus: int = 1) -> float | None:
        """The error of the user's own runs, if they used all the job's features on at least half as many GPUs."""
        if not (own := self.own) or not {*used} <= {*own.features} or gpus > 2 * own.most_gpus:
            return None
        notes.assume(ranges, f"from the calibration's {own.runs} run{'s' if own.runs > 1 else ''}")
        return own.error

    def unmeasured(self, used: Collection[str]) -> list[str]:
        return [name for name in used if name not in self.features and not (self.own and name in self.own.features)]

    def widened(
        self, error: float, used: Collection[str], chip: Chip, consequence: str, notes: Notes, gpus: int = 1
    ) -> float:
        """The error, widened for the features, scale and chip that no run covers. A warning ends in `consequence`."""
        own, uncovered = self.own, []
        is_measured = own or self.is_fitted
        if is_measured and (new := self.unmeasured(used)):
            error *= self.feature_factor if self.is_fitted else 1.0
            if routine := [name for name in new if name in self.routine]:
                notes.assume("likely range", "wider", f"no measured run has {' or '.join(routine)}")
            if rare := [name for name in new if name not in routine]:
                uncovered.append(f" with {' or '.join(rare)}")
        if gpus > 2 * (most_gpus := max(self.most_gpus, own.most_gpus if own else 0)) > 0:
            error += ERROR_PER_DOUBLING * math.log2(gpus / most_gpus)
            uncovered.append(f" on more than {most_gpus:,} GPUs")
        if not own:
            error, other_chip = _widened_for(chip, self.architectures, error)
            # Users know that their own chip is unmeasured, but a rate far off its base's may be a slip of units.
            if not chip.is_listed or BINNING < chip.departure <= NEW_CHIP:
                notes.assume("likely range", "wider", f"no measured run is on {chip.name}")
            elif is_measured or not is_timed(chip) or chip.departure > NEW_CHIP:
                uncovered += other_chip
        if uncovered or not is_measured:
            name = self.software if self.is_fitted else f"the profile {self.software}"
            notes.warn(f"No measured run covers {name}{', or'.join(uncovered)}, so {consequence}.")
        return error


def _widened_for(chip: Chip, measured_on: Collection[str], error: float) -> tuple[float, list[str]]:
    """The error on this chip and, if the software was not measured on one like it, the words to say so."""
    # The further a changed chip's rates are from those of its base, the less the base's timings say.
    novelty = min(1.0, math.log(max(1.0, chip.departure / BINNING), NEW_CHIP / BINNING)) if is_timed(chip) else 1.0
    added = UNTIMED_CHIP_ERROR * novelty
    is_measured = chip.is_listed and chip.architecture.name in measured_on
    if is_measured and chip.departure <= BINNING:
        return error, []
    if not is_measured and is_timed(chip):
        added = max(added, OTHER_GPU_ERROR)
    if chip.departure > BINNING:
        return math.hypot(error, added), [f" on a chip with a rate {chip.departure:,.1f} times off that of its base"]
    return math.hypot(error, added), [f" on {chip.architecture.name} chips"]


def is_timed(chip: Chip) -> bool:
    return chip.is_listed and chip.architecture.is_timed

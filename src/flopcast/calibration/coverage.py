"""How far to trust forecasts of runs like those in a calibration."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from flopcast.base.extras import optional
from flopcast.base.num import Array
from flopcast.calibration.solver import Problem
from flopcast.job.calibration import Coverage
from flopcast.workloads.serving.forecast import ServingEvaluation
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.evaluation import TrainingEvaluation
from flopcast.workloads.training.result import Prediction

SPEEDS = ("step_time_s", "tokens_per_s", "mfu", "tpot_s", "output_tokens_per_s")
LEAST_ERROR = 0.05
PRIOR_JOBS = 2  # the error before a calibration weighs as much as this many of its jobs


def coverage(problem: Problem, best: Array, runs: Mapping[int, Prediction | ServingPrediction]) -> list[Coverage]:
    """`runs` has the first forecast for each row of the problem that measures a run's speed."""
    groups: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    used, errors = {}, {}
    for row, first in runs.items():
        evaluation = TrainingEvaluation(first) if isinstance(first, Prediction) else ServingEvaluation(first)
        used[row], errors[row] = evaluation.features, evaluation.speed_error or LEAST_ERROR
        groups[evaluation.software, first.gpu_name][repr(first.job)].append(row)  # repeats of a job count once
    return [
        Coverage(
            software=software,
            gpu=gpu,
            runs=len(jobs),
            most_gpus=max(runs[rows[0]].job.system.gpus or 1 for rows in jobs.values()),
            features=sorted({name for rows in jobs.values() for name in used[rows[0]]}),
            error=_error(problem, best, [*jobs.values()], min(errors[rows[0]] for rows in jobs.values())),
        )
        for (software, gpu), jobs in groups.items()
    ]


def _error(problem: Problem, best: Array, jobs: list[list[int]], first_error: float) -> float:
    """The share within which four in five further runs should lie. One job alone says nothing of their scatter."""
    masks = [np.isin(np.arange(len(problem.suites)), rows) for rows in jobs]
    # The less that the forecasts agreed to begin with, the less sure it is that the right constants moved.
    surprise = float(np.abs(problem.errors(problem.prior, np.any(masks, axis=0))).max()) / 2
    fitted = [problem.without(best, rows) if len(jobs) > 1 else best for rows in masks]
    squares = [np.mean(problem.errors(logs, rows)[rows] ** 2) for logs, rows in zip(fitted, masks, strict=True)]
    scatter = _prediction_error(squares, first_error) if len(jobs) > 1 else np.expm1(np.sqrt(squares[0]))
    return round(float(min(1000, max(LEAST_ERROR, max(surprise, first_error) / len(jobs) ** 0.5, scatter))), 3)


def _prediction_error(squares: Sequence[float], first_error: float) -> float:
    """Student's 80 % prediction interval, from each left-out job's squared error in logarithms.

    A few jobs may agree by luck, so the error before the calibration is pooled with theirs.
    """
    special, count = optional("scipy.special"), len(squares) + PRIOR_JOBS
    first_square = (np.log1p(first_error) / special.ndtri(0.9)) ** 2
    return float(np.expm1(special.stdtrit(count, 0.9) * np.sqrt((sum(squares) + PRIOR_JOBS * first_square) / count)))

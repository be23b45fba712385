"""The shapes and token counts that make the best use of a budget, each with its best layout."""

import math
import time
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import HOUR_S
from flopcast.job.edit import edited, plain, with_fields
from flopcast.job.schema import Job, Serve, Top
from flopcast.job.validate import checked_value
from flopcast.results.evidence import general_error
from flopcast.results.result import Result, amended
from flopcast.studies.best import best_of
from flopcast.studies.budgets.budget import Budget, budget_of
from flopcast.studies.budgets.choice import Goal, LeastLoss, Rates, cheapest_over_life, ranked_shapes
from flopcast.studies.budgets.laws import ScalingLaw, load_law
from flopcast.studies.budgets.shapes import Shape
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.forecast import predict_training
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import SearchResult, quick_search

LOSS_CLAIM = "The loss is the scaling law's claim, not flopcast's measurement. Your data and recipe will move it."
_USUAL_REQUEST = {"input_len": 1024, "output_len": 256, "max_tpot_s": 0.05}
MOST_TOKENS = 10**18
_ServedTokens = Annotated[int, Meta(ge=1, le=MOST_TOKENS, extra={"decimal": True})]


class BudgetPlan(Prediction, frozen=True, kw_only=True):
    loss: float
    serving_gpu_hours: float | None = None
    lifetime_gpu_hours: float | None = None
    lifetime_cost_usd: float | None = None
    serving: ServingPrediction | None = None  # the cheapest deployment for each token


class BudgetResult(Result, frozen=True, kw_only=True):
    plans: list[BudgetPlan]  # best first
    days: float  # of the budget
    law: ScalingLaw
    loss_note: str
    served_tokens: int | None = None
    compute_optimal: BudgetPlan | None = None  # with tokens to serve: the plan with the budget's lowest loss
    shapes: int
    layouts: int
    seconds: float
    assumed: list[str]
    warnings: list[str]


def plan_budget(
    job: Job | Mapping[str, Any],
    *,
    days: float | str | None = None,
    dollars: float | str | None = None,
    law: str | Mapping[str, Any] | None = None,
    served_tokens: int | str | None = None,
    top: int = 5,
) -> BudgetResult:
    """The dense models that reach the lowest loss within the days or the dollars, under a scaling law.

    The job needs only its `system`; its `train.tokens` are the most that there are. With `served_tokens`, prompts
    included, the winner is the model that, trained on the budget, costs the least over its life for its loss.
    """
    started_s, notes = time.perf_counter(), Notes()
    top = checked_value(top, Top, "top")
    served = checked_value(served_tokens, _ServedTokens | None, "served_tokens")
    budget, scaling = budget_of(job, days, dollars, notes), load_law(law, notes)
    forecasts = _Forecasts(budget, _requests(budget.serve, notes) if served else None)
    if not served and budget.serve != Serve():
        raise InputError("serve: has no use without the tokens to be served; give them (--served-tokens 10T).")
    assert budget.job.train
    least_loss = LeastLoss(scaling, budget.gpu_s, budget.job.train.tokens or MOST_TOKENS)
    shapes = ranked_shapes(least_loss, forecasts.training_rates, Rates(6 / budget.rough_flops_s), budget.vocab)
    if not shapes:
        raise InputError(f"No model can be trained on this budget. Of the last one tried: {forecasts.problem}")
    larger = [shape for shape in forecasts.searches if shape.parameters > 1.1 * shapes[0].parameters]
    if larger and not set(larger) & set(shapes):
        notes.warn(
            "No larger model fits these GPUs, although it might reach a lower loss. Try more GPUs for less time."
        )
    goal: Goal = least_loss
    compute_optimal = None
    if served:
        if forecasts.lifetime_rates(shapes[0]) is None:
            raise InputError(f"serve: the budget's best model cannot be served as asked. {forecasts.problem}")
        compute_optimal = forecasts.plan(shapes[0], least_loss, served)
        goal, shapes = cheapest_over_life(least_loss, shapes[0], served, forecasts.lifetime_rates, budget.vocab)
    plans = _with_near_ties([forecasts.plan(shape, goal, served) for shape in shapes[:top]], scaling)
    return BudgetResult(
        plans=plans,
        days=budget.days,
        law=scaling,
        loss_note=LOSS_CLAIM,
        served_tokens=served,
        compute_optimal=compute_optimal,
        shapes=len(forecasts.searches),
        layouts=sum(found.layouts for found in forecasts.searches.values() if found),
        seconds=time.perf_counter() - started_s,
        assumed=notes.assumed,
        warnings=notes.warnings,
    )


def _requests(serve: Serve, notes: Notes) -> Serve:
    if serve.rate or serve.concurrency or serve.trace:
        raise InputError("serve: `plan` takes fleets to be fully loaded; leave out rate, concurrency and trace.")
    notes.assume("serving", "on the same kind of GPU, always fully loaded")
    usual = {name: notes.default(f"serve.{name}", getattr(serve, name), own) for name, own in _USUAL_REQUEST.items()}
    return structs.replace(serve, **usual)


def _with_near_ties(plans: list[BudgetPlan], law: ScalingLaw) -> list[BudgetPlan]:
    """Marks those that would win if they were faster by as much as layouts are misjudged."""
    gain = 1 + general_error("layout_error")
    first, *others = sorted(plans, key=lambda plan: plan.lifetime_gpu_hours or plan.loss)

    def is_close(plan: BudgetPlan) -> bool:
        if plan.lifetime_gpu_hours and first.lifetime_gpu_hours:
            return plan.lifetime_gpu_hours <= gain * first.lifetime_gpu_hours
        return law.loss(plan.parameters, gain * (plan.tokens or 1)) <= first.loss

    return [first, *(amended(plan, too_close_to_call=is_close(plan)) for plan in others)]


class _Forecasts:
    """Each shape's best layout and cheapest deployment, searched once."""

    def __init__(self, budget: Budget, requests: Serve | None) -> None:
        assert budget.job.train
        self.budget, self.requests, self.problem = budget, requests, ""
        self.searches: dict[Shape, SearchResult | None] = {}
        self._deployments: dict[Shape, ServingPrediction | None] = {}
        self._request_tokens = (requests.input_len or 0) + (requests.output_len or 0) if requests else 0
        self._context = max(budget.job.train.seq_len, 2 * self._request_tokens)

    def training_rates(self, shape: Shape) -> Rates | None:
        """Failures and checkpoints are counted."""
        if shape not in self.searches:
            self.searches[shape] = self._search(shape)
        best = found.plans[0] if (found := self.searches[shape]) and found.plans else None
        return Rates(best.gpu_hours * HOUR_S / best.tokens) if best and best.gpu_hours and best.tokens else None

    def lifetime_rates(self, shape: Shape) -> Rates | None:
        if (rates := self.training_rates(shape)) and shape not in self._deployments:
            self._deployments[shape] = self._deployment(shape)
        if rates is None or (fleet := self._deployments[shape]) is None:
            return None
        return Rates(rates.training, fleet.gpus / (fleet.requests_per_s or 1) / self._request_tokens)

    def _search(self, shape: Shape) -> SearchResult | None:
        rough_tokens = math.ceil(self.budget.gpu_s * self.budget.rough_flops_s / 6 / shape.parameters)
        fields = {"model": shape.config(self._context), "train.tokens": min(rough_tokens, MOST_TOKENS)}
        try:
            found = quick_search(edited(self.budget.job, fields))
        except InputError as refusal:
            self.problem = str(refusal)
            return None
        if found.plans and found.plans[0].is_safe:
            self.problem = " ".join(found.plans[0].warnings)  # they say why, if the run never finishes
            return found
        self.problem = "It does not fit in memory with a margin; try a shorter --seq-len."
        return structs.replace(found, plans=[])

    def _deployment(self, shape: Shape) -> ServingPrediction | None:
        system = with_fields(plain(self.budget.job.system), {"gpus": None, "megawatts": None})
        best = best_of(edited({"model": shape.config(self._context), "system": system, "serve": self.requests}, {}))
        self.problem = best.reason or ""
        return best.answer if isinstance(best.answer, ServingPrediction) else None

    def plan(self, shape: Shape, goal: Goal, served_tokens: int | None) -> BudgetPlan:
        """The shape's best layout, run for the whole steps that the goal asks."""
        found, rates = self.searches[shape], (self.lifetime_rates if served_tokens else self.training_rates)(shape)
        assert found and rates
        best = found.plans[0]
        step_tokens = round(best.tokens_per_s * best.step_time_s)
        steps = max(1, math.floor(goal.tokens(shape.parameters, rates) / step_tokens))
        while True:  # a shorter run's last checkpoint weighs more, so the rate is not quite constant
            run = predict_training(edited(best.job, {"train.tokens": steps * step_tokens}))
            if steps == 1 or (run.days or 0) <= self.budget.days:
                break
            steps = max(1, math.floor(steps * self.budget.days / (run.days or 1)))
        figures = structs.asdict(amended(run, assumed=best.assumed, warnings=[*found.warnings, *run.warnings]))
        if served_tokens:
            serving_hours, price = served_tokens * rates.serving / HOUR_S, run.job.system.usd_per_gpu_hour
            hours = (run.gpu_hours or 0) + serving_hours
            figures |= {"serving_gpu_hours": serving_hours, "serving": self._deployments[shape]}
            figures |= {"lifetime_gpu_hours": hours, "lifetime_cost_usd": price and price * hours}
        return BudgetPlan(**figures, loss=goal.law.loss(run.parameters, steps * step_tokens))

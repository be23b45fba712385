"""The best use of a budget, as text and as a page with charts."""

from msgspec import structs

from flopcast.report.figures import RANGES_KEY, ranged_figure
from flopcast.report.text import detail, figure, joined, keyed_table, paragraph, short
from flopcast.report.training import heading, plan_text, rank_text, run_time_text, run_unit
from flopcast.report.training_page import prediction_page, prediction_plots
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, dollars, optional_figure, tables_of
from flopcast.report.visual.plane import Dot, Plane, linear, logarithmic
from flopcast.studies.budgets.search import BudgetPlan, BudgetResult

_TIE = "too close to the winner to tell apart"


def budget_text(found: BudgetResult) -> str:
    best = found.plans[0]
    title = f"Best of {found.shapes} shapes and {found.layouts:,} layouts (searched in {found.seconds:.1f} s)"
    ties = [f"  ~ {_TIE}"] if any(plan.too_close_to_call for plan in found.plans) else []
    return joined(
        paragraph(f"{_verdict(found)} {_claim(found)}"),
        "\n".join([title, keyed_table(_rows(found)), *ties]),
        detail(paragraph(f"{_source(found)} The law is {_formula(found)}.", "Law", 9)),
        detail(heading(best)),
        plan_text(best, "Winner", found.assumed),
    )


def _verdict(found: BudgetResult) -> str:
    best, other = found.plans[0], found.compute_optimal
    cost = "" if best.cost_usd is None else f" and {dollars(best.cost_usd)}"
    verdict = f"Train {_size(best)}, in {run_time_text(best)}{cost}. The law gives a loss of {best.loss:.3f}."
    if other is None:
        return verdict
    life = f"{verdict} With {short(found.served_tokens or 0)} tokens served, its life costs {_life(best)}"
    if other.parameters == best.parameters:
        return f"{life}. No other model of that loss costs less."
    return f"{life}. The budget's lowest loss, {other.loss:.3f}, takes {_size(other)}, whose life costs {_life(other)}."


def _size(plan: BudgetPlan) -> str:
    return f"{short(plan.parameters)} parameters on {short(plan.tokens or 0)} tokens"


def _life(plan: BudgetPlan) -> str:
    usd = plan.lifetime_cost_usd
    return dollars(usd) if usd else f"{short(plan.lifetime_gpu_hours or 0)} GPU-hours"


def _shape(rank: int, plan: BudgetPlan) -> dict[str, str]:
    config = plan.job.model
    assert isinstance(config, dict)
    row = {"#": rank_text(rank, plan), "size": short(plan.parameters), "width": str(config["hidden_size"])}
    return row | {"layers": str(config["num_hidden_layers"]), "tokens": short(plan.tokens or 0)}


def _rows(found: BudgetResult) -> list[dict[str, str]]:
    rows = []
    for rank, plan in enumerate(found.plans, 1):
        row = _shape(rank, plan)
        if found.served_tokens:
            unit, per_day = run_unit(found.plans[0].days)
            row |= {unit: figure((plan.days or 0) * per_day), "serving GPU-h": optional_figure(plan.serving_gpu_hours)}
            row |= {"life GPU-h": optional_figure(plan.lifetime_gpu_hours)}
        else:
            row |= {"a parameter": figure((plan.tokens or 0) / plan.parameters), "loss": f"{plan.loss:.4f}"}
        rows.append(row | {"MFU": f"{plan.mfu:.0%}"})
    return rows


def _formula(found: BudgetResult) -> str:
    law = found.law
    formula = f"loss = {law.e:g} + {law.a:g} / N^{law.alpha:g} + {law.b:g} / D^{law.beta:g}"
    return f"{formula}, for N parameters and D tokens"


def _source(found: BudgetResult) -> str:
    return f"{found.law.source or 'Your coefficients'}. {found.loss_note}"


def _claim(found: BudgetResult) -> str:
    authors, most = (found.law.source or "your law").partition(",")[0], found.law.most_parameters
    fitted = f", fitted to models of up to {short(most)}" if most and found.plans[0].parameters > most else ""
    return f"Losses are the claim of {authors}{fitted}, and not flopcast's measurement."


def budget_page(found: BudgetResult) -> Page:
    best = found.plans[0]
    page = prediction_page(best)
    figures = [
        Figure("Parameters", short(best.parameters)),
        Figure("Tokens", short(best.tokens or 0), f"{figure((best.tokens or 0) / best.parameters)} a parameter"),
        Figure("Loss", f"{best.loss:.3f}", "as the law claims"),
        *(each for each in page.figures if each.label in ("Whole run", "Cost")),
        *([Figure("Over its life", _life(best), "training and serving")] if found.served_tokens else []),
    ]
    rows = [
        _shape(rank, plan)
        | {"loss": f"{plan.loss:.4f}", "training": ranged_figure(plan, "days")}
        | {"its cost": dollars(plan.cost_usd) if plan.cost_usd else ""}
        | {"over its life": _life(plan) if found.served_tokens else ""}
        for rank, plan in enumerate(found.plans, 1)
    ]
    note = f"{RANGES_KEY} ~ means {_TIE}. The law is {_formula(found)}: {_source(found)}"
    return structs.replace(
        page,
        kind="Plan for a budget",
        verdict=_verdict(found),
        trust=f"{page.trust} {_claim(found)}",
        figures=figures,
        tables=tables_of("The best shapes", rows, note),
        assumed=[*found.assumed, *page.assumed],
        warnings=[*found.warnings, *page.warnings],
    )


def budget_plots(found: BudgetResult) -> list[Plot]:
    own = Plot("shapes", lambda: _lives(found) if found.served_tokens else _losses(found))
    return [own, *prediction_plots(found.plans[0])[:2]]


def _losses(found: BudgetResult) -> Chart:
    dots = [
        Dot(plan.parameters, plan.loss, f"{_size(plan)}: {plan.loss:.4f}", label=short(plan.parameters))
        for plan in found.plans
    ]
    plane = Plane(logarithmic("parameters", (d.x for d in dots)), linear("loss", (d.y for d in dots), zero=False))
    plane.dots(dots)
    return plane.chart("Loss for the same budget", "By the law, on the tokens that each shape gets through.")


def _lives(found: BudgetResult) -> Chart | None:
    plans = {plan.parameters: plan for plan in (*found.plans, found.compute_optimal) if plan}
    rows = [
        Bar(_size(plan), plan.lifetime_gpu_hours or 0, f"{_life(plan)} · loss {plan.loss:.3f}")
        for plan in plans.values()
    ]
    return bar_chart("Cost over the model's life", "Training and serving together.", rows)

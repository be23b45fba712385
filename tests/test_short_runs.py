"""A run of minutes or hours is not shown in days."""

from helpers import job, llama

from flopcast import fewest_gpus, predict, strong_scaling
from flopcast.report.sizing import scaling_plots, sizing_plots, sizing_text
from flopcast.report.visual.chart import built
from flopcast.web.facts import side_by_side

SHORT = job(llama(4, 2048), "h100", "fsdp", {"gpus": None}, {"global_batch": 8, "tokens": "300M"})


def charts_text(plots):
    return str([chart.spec for chart in built(plot for plot in plots if not plot.is_slow)[0].values()])


def test_a_deadline_of_hours_is_stated_and_drawn_in_hours():
    found = fewest_gpus(SHORT, deadline_days=0.125, max_gpus=2)
    assert "finish in 3 hours" in sizing_text(found)
    assert "deadline 3 hours" in charts_text(sizing_plots(found)[:1])


def test_the_cost_of_finishing_sooner_is_drawn_in_minutes():
    text = charts_text(scaling_plots(strong_scaling(SHORT, [1, 2])))
    assert "minutes" in text and "days" not in text


def test_the_page_compares_short_runs_in_minutes():
    result = predict(SHORT | {"system": {"gpu": "h100", "gpus": 1}})
    assert "minutes" in str(side_by_side([result, result], []))

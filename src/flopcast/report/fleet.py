"""A search for serving fleets, for people."""

import math
from collections.abc import Sequence

from flopcast.base.errors import and_joined
from flopcast.report.serving import Plain, answer_text, cell, has_answers, heading, pools_text, serving_text, split_text
from flopcast.report.text import (
    assumed_text,
    brief,
    counted,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    paragraph,
)
from flopcast.workloads.serving.search.cheapest import FleetResult
from flopcast.workloads.serving.search.routers import MOST_GROWTH

LOSSY = "* This format changes the model's outputs, so check their quality."
MOST_HOURS_SHOWN = 48
MOST_POINTS_SHOWN = 10  # of a frontier, without --details


def fleet_text(search: FleetResult, of_file: str = "") -> str:
    """`of_file` compares the winner with a launch configuration's own plan."""
    found = search.to_dict()
    if closest := found.get("closest"):
        misfit = f"No layout fits in memory ({found['layouts']:,} tried)."
        verdict = " ".join(found["warnings"]) if "unmet" in found else misfit
        if found.get("fixes"):  # one list is enough, and these come with their speeds
            closest |= {"would_fit": []}
        return serving_text(closest, "Closest", paragraph(verdict), _fixes(found.get("fixes")), rest=of_file)
    remarks, winner = "\n".join(map(paragraph, found["warnings"])), found["plans"][0]
    if found["layouts"] == 1 and "margin" not in found and "frontier" not in found:
        return serving_text(winner, "Plan", rest=joined(remarks, of_file))
    layouts = counted(found["layouts"], "layout")
    counts = f"Cheapest of {layouts} ({found['simulated']:,} simulations in {found['seconds']:.1f} s)"
    ranking = "\n".join(filter(None, [counts, _ranking(found["plans"]), _lossy_note(found["plans"])]))
    if of_file or "frontier" in found:  # either says more than the runners-up
        ranking = detail(ranking, _lossy_note([winner]))
    rest = joined(of_file, _hours(found), ranking, remarks)
    if "frontier" in found:
        return _frontier_text(found, rest)
    pools = (
        paragraph(f"{saving} For their figures, add --disaggregated.") if (saving := pools_saving_text(found)) else ""
    )
    return serving_text(winner, "Winner", pools, more=_winner_lines(found), rest=rest)


def _winner_lines(found: Plain) -> dict[str, str]:
    winner, other_router = found["plans"][0], found.get("other_router", {})
    copies = winner["job"]["serve"].get("redundant_experts")
    lines = {
        "Experts": copies and f"At least {copies:,} redundant copies in each layer (+{copies}), with a load balancer.",
        "Margin": margin_text(found),
        "Router": other_router.get("gpus") != winner["gpus"] and router_text(found),
        "Rent": rental_text(found),
    }
    return {name: text for name, text in lines.items() if text}


def pools_saving_text(found: Plain) -> str:
    """What separate pools would take in place of the winner's one."""
    if not (pools := found.get("pools")):
        return ""
    winner, key = found["plans"][0], "usd_per_hour" if "usd_per_hour" in pools else "gpus"
    gpus = counted(pools["gpus"], "GPU") + (
        f" of {pools['gpu_name']}" if pools["gpu_name"] != winner["gpu_name"] else ""
    )
    price = f" and ${figure(pools[key])} an hour" if key == "usd_per_hour" else ""
    saving, fleet = 1 - pools[key] / winner[key], pools_text(pools["job"]["plan"]) + copies_text(pools)
    need = f"Separate prefill and decode pools need only {gpus}{price}, {saving:.0%} less than the winner's one pool"
    return f"{need}: {fleet}."


def margin_text(found: Plain, switch: str = "--spare-capacity 0") -> str:
    """What a search's winner has in hand, and what that costs."""
    if not (margin := found.get("margin")) or not found["plans"]:
        return ""
    gpus, serve = found["plans"][0]["gpus"], found["plans"][0]["job"]["serve"]
    most, without = margin.get("requests_per_s_within_limits"), margin.get("gpus_without")
    holds = "Within its limits" if {"max_ttft_s", "max_tpot_s"} & serve.keys() else "It keeps up"
    kept = f"{holds} at up to {figure(most)} requests/s{' on average' if 'trace' in serve else ''}." if most else ""
    if not margin["is_kept"]:
        return f"{kept} It is tight.".lstrip()
    cost = f" With {switch}, this split would need {counted(without, 'GPU')}." if without and without < gpus else ""
    return (kept or "Within its limits under other seeds too.") + cost


def router_text(found: Plain) -> str:
    if not (other := found.get("other_router")):
        return ""
    gpus, needed, name = found["plans"][0]["gpus"], other.get("gpus"), other["routing"]
    if needed is None:
        return f"Behind a {name} router, no fleet was found with up to {MOST_GROWTH} times as many replicas."
    if needed == gpus:
        return f"A {name} router would need as many GPUs."
    return f"Behind a {name} router, about {counted(needed, 'GPU')} ({needed / gpus - 1:+.0%})."


def rental_text(found: Plain) -> str:
    if not (rental := found.get("rental")):
        return ""
    is_mixed = len({each["gpu_name"] for each in rental["machines"]}) > 1

    def machines(each: Plain) -> str:
        gpus = f"{each['gpus']} {each['gpu_name']}" if is_mixed else counted(each["gpus"], "GPU")
        return (
            f"{each['count']:,} x {each['instance']}"
            if "instance" in each
            else f"{counted(each['count'], 'machine')} of {gpus}"
        )

    text = and_joined(map(machines, rental["machines"]))
    if idle := rental["gpus"] - found["plans"][0]["gpus"]:
        dollars = f", at ${figure(rental['usd_per_hour'])} an hour in all" if "usd_per_hour" in rental else ""
        text += f", with {counted(idle, 'GPU')} idle{dollars}"
    return f"{text}."


def copies_text(plan: Plain) -> str:
    copies = plan["job"]["serve"].get("redundant_experts")
    return f" +{copies}" if copies else ""


def formats_cell(plan: Plain) -> str:
    serve, lossy = plan["job"]["serve"], plan.get("changes_outputs", ())
    return "/".join(serve[name] + ("*" if f"serve.{name}" in lossy else "") for name in ("weights", "kv_cache"))


def has_format_choice(plans: Sequence[Plain]) -> bool:
    return len(set(map(formats_cell, plans))) > 1 or any("changes_outputs" in plan for plan in plans)


def _lossy_note(plans: Sequence[Plain]) -> str:
    return paragraph(LOSSY, "", 2) if any("changes_outputs" in plan for plan in plans) else ""


def hour_rows(found: Plain) -> list[dict[str, str]]:
    def share(hour: Plain, key: str) -> str:
        return f"{math.floor(1000 * hour[key] + 1e-6) / 1000:.1%}" if key in hour else ""  # 100 % only if none misses

    return [
        {
            "hour": str(index),
            "requests/s": figure(hour["requests_per_s"]),
            "replicas": " > ".join(f"{hour[key]:,}" for key in ("prefill_replicas", "replicas") if key in hour),
            "GPUs": f"{hour['gpus']:,}",
            "within limits": share(hour, "attainment"),
            "on the fixed fleet": share(hour, "fixed_attainment"),
        }
        for index, hour in enumerate(found.get("hourly", {}).get("hours", ()))
    ]


def elastic_text(hourly: Plain) -> str:
    def cost(fleet: str) -> str:
        dollars = f" (${figure(hourly[f'{fleet}_usd'])})" if f"{fleet}_usd" in hourly else ""
        return f"{figure(hourly[f'{fleet}_gpu_hours'])} GPU-hours{dollars}"

    key = "usd" if "fixed_usd" in hourly else "gpu_hours"
    saving = 1 - hourly[f"elastic_{key}"] / hourly[f"fixed_{key}"]
    outcome = f"{saving:.0%} less" if saving >= 0.005 else "which saves nothing"
    return f"The winner, as a fixed fleet, takes {cost('fixed')}. An elastic one takes {cost('elastic')}, {outcome}."


def _hours(found: Plain) -> str:
    if not (rows := hour_rows(found)):
        return ""
    if all(hour["replicas"] == 1 and hour.get("prefill_replicas", 1) == 1 for hour in found["hourly"]["hours"]):
        smaller = " One with a lower --tp may." if found["plans"][0]["job"]["plan"].get("tp", 1) > 1 else ""
        return paragraph(f"The winner is one replica, so it cannot shrink in quiet hours.{smaller}")
    if all(hour["gpus"] == found["hourly"]["fixed_gpus"] for hour in found["hourly"]["hours"]):
        return paragraph(
            f"Each of the {len(rows):,} hours needs the whole fleet, so an elastic one would save nothing."
        )
    rest = (
        f"  The first {MOST_HOURS_SHOWN} of {len(rows):,} hours; --format json has them all."
        if rows[MOST_HOURS_SHOWN:]
        else ""
    )
    assumed = listing(found["hourly"]["assumed"], "; ", "  Assumed:", 11)
    parts = keyed_table(rows[:MOST_HOURS_SHOWN]), rest, paragraph(elastic_text(found["hourly"]), "", 2), assumed
    by_hour = "\n".join(["An elastic fleet, by the hour", *filter(None, parts)])
    return detail(by_hour, paragraph(elastic_text(found["hourly"])))


def _ranking(plans: Sequence[Plain]) -> str:
    tail = plans[0]["job"]["serve"].get("limits_on", "mean").replace("mean", "p99")
    unit = "tok" if has_answers(plans[0]["job"]["serve"]) else "req"
    is_mixed = len({plan["gpu_name"] for plan in plans}) > 1
    rows = [
        {
            "GPU": plan["gpu_name"][:14] if is_mixed else "",
            "weights/KV": formats_cell(plan) if has_format_choice(plans) else "",
            "replicas": pools_text(plan["job"]["plan"]) + copies_text(plan),
            "GPUs": f"{plan['gpus']:,}",
            f"$/M{unit}": cell(plan, "usd_per_million_tokens"),
            f"TTFT ms/{tail}": f"{cell(plan, 'ttft_s', 1e3)}/{cell(plan, f'ttft_{tail}_s', 1e3)}",
            f"TPOT ms/{tail}": f"{cell(plan, 'tpot_s', 1e3)}/{cell(plan, f'tpot_{tail}_s', 1e3)}"
            if unit == "tok"
            else "",
            f"kJ/M{unit}": cell(plan, "energy_j_per_token", 1e3),
            f"{unit}/s/GPU": cell(plan, "tokens_per_s_per_gpu"),
        }
        for plan in plans
    ]
    return keyed_table(rows, "GPU", "weights/KV", "replicas")


def _frontier_text(found: Plain, rest: str) -> str:
    """With no load given, the frontier is the answer, and the winner only its cheapest end."""
    points, winner = found["frontier"], found["plans"][0]
    more = {"Load": f"{winner['job']['serve']['concurrency']:,} requests in flight."} | _winner_lines(found)
    whole = serving_text(winner, "Cheapest", _frontier_table(points), more=more, rest=rest, has_load=False)
    answer = _frontier_table(_thinned(points)), answer_text(winner, "Cheapest", more), rest
    return detail(whole, brief(joined(heading(winner, has_load=False), *answer, assumed_text(winner["assumed"]))))


def _thinned(points: Sequence[Plain]) -> list[Plain]:
    """Drops the point whose neighbours are closest to each other, until the rest fit a screen."""
    kept = list(points)

    def gap(index: int) -> float:
        keys = "tokens_per_s_per_user", "tokens_per_s_per_gpu"
        return sum(abs(math.log(kept[index - 1][key] / kept[index + 1][key])) for key in keys)

    while len(kept) > MOST_POINTS_SHOWN:
        del kept[min(range(1, len(kept) - 1), key=gap)]
    return kept


def _frontier_table(points: Sequence[Plain]) -> str:
    is_mixed = len({point["gpu_name"] for point in points}) > 1
    rows = [
        {
            "tok/s/user": cell(point, "tokens_per_s_per_user"),
            "tok/s/GPU": cell(point, "tokens_per_s_per_gpu"),
            "$/Mtok": cell(point, "usd_per_million_tokens"),
            "in flight": f"{point['concurrency']:,}",
            "replicas": split_text(point["plan"]),
            "GPU": point["gpu_name"][:14] if is_mixed else "",
            "token budget": f"{budget:,}" if (budget := point.get("settings", {}).get("max_batch_tokens")) else "",
        }
        for point in points
    ]
    return f"Frontier, from the quickest to the cheapest\n{keyed_table(rows, 'GPU', 'replicas')}" if rows else ""


def _fixes(fixes: Sequence[Plain] | None) -> str:
    if not fixes:
        return "" if fixes is None else "Nor does a nearby job. Try a GPU with more memory, or a shorter context."
    lines = ["Changes that fit, cheapest first"]
    for rank, fix in enumerate(fixes, 1):
        speed = f"{figure(fix['tokens_per_s_per_gpu'])} tokens/s a GPU, TPOT {duration(fix['tpot_s'])}"
        change = fix["change"] + (" (changes the model's outputs)" if "changes_outputs" in fix else "")
        lines.append(paragraph(f"{change}: {pools_text(fix['job']['plan'])}, {speed}", f"{rank:>3}", 5))
    return "\n".join(lines)

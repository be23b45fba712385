"""Serving forecasts, for people."""

from collections.abc import Mapping
from typing import Any

from flopcast.base.displayed import Displayed
from flopcast.report.text import (
    assumed_text,
    byte_size,
    counted,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    paragraph,
    software_name,
    stacked,
    table,
)

Plain = Mapping[str, Any]  # a result, as JSON has it

CAUSES = {
    "weight_reads": "reading weights",
    "products": "GEMMs",
    "decode_attention": "reading the KV cache",
    "prompt_attention": "attention to prompts",
    "small_kernels": "small kernels",
    "communication": "communication",
    "host": "waiting for the host",
}
MEMORY_PARTS = {"weights": "weights_gib", "working memory": "working_memory_gib", "KV cache": "kv_cache_gib"}


def deployment_text(result: Displayed) -> str:
    return serving_text(result.to_dict())


def serving_text(
    result: Plain, title: str = "Plan", *lead: str, more: Mapping[str, str] = {}, rest: str = "", has_load: bool = True
) -> str:
    """The sections of `lead` come before the answer, and `rest` after it. `more` are lines of the answer, by label."""
    answer, parts = answer_text(result, title, more), _memory(result)
    if result["fits"]:
        breakdowns = joined(_spending(result), _growth(result), stacked(parts, _capacity(result)))
        routers = detail(_routers(result)) if "Router" in more else _routers(result)
        sections = [_times(result), rest, routers, detail(breakdowns)]
    else:
        sections = [rest, stacked(parts, detail(_capacity(result)))]
    return joined(heading(result, has_load=has_load), *lead, answer, *sections, assumed_text(result["assumed"]))


def heading(result: Plain, *, has_load: bool) -> str:
    what, load = heading_lines(result, has_load=has_load)
    return f"{paragraph(what)}\n{listing(load.split('; '), '; ')}"


def heading_lines(result: Plain, *, has_load: bool = True) -> tuple[str, str]:
    """What is served, and the load. Unless the user's job `has_load`, a search has chosen the result's."""
    job, serve = result["job"], result["job"]["serve"]
    if not has_load:
        load = "any load"
    elif clients := serve.get("concurrency"):
        load = "all at once" if clients == "max" else f"{clients:,} in flight"
    else:
        load = f"{serve.get('rate', 0):g} a second"
    media = [counted(serve["images"], "image")] if serve.get("images") else []
    media += [f"{serve['audio_s']:g} s of audio"] if serve.get("audio_s") else []
    inputs = " and ".join([f"{serve.get('input_len', 0):,} tokens", *media])
    if prefix := serve.get("shared_prefix_len"):
        groups = f" in {serve['prefix_groups']:,} groups" if serve.get("prefix_groups", 1) > 1 else ""
        inputs += f" ({prefix:,} shared{groups})"
    load += f", {serve['turns']} turns a session" if serve.get("turns", 1) > 1 else ""
    asked = f"{inputs} in, {serve['output_len']:,} out, {load}" if "output_len" in serve else f"{inputs} in, {load}"
    limits = [f"{name[4:8].upper()} {duration(serve[name])}" for name in ("max_ttft_s", "max_tpot_s") if name in serve]
    within = f"; {serve.get('limits_on', 'mean')} within {' and '.join(limits)}" if limits else ""
    what = f"{result['model_name']} in {serve['weights']} on {result['gpu_name']} with {software_name(job['software'])}"
    return what, serve.get("trace", asked) + within


def split_text(plan: Plain) -> str:
    degrees = [f"{axis}{plan[axis]}" for axis in ("tp", "pp", "ep") if plan.get(axis, 1) > 1 or axis == "tp"]
    switches = [name for name, key in (("adp", "attention_dp"), ("overlap", "ep_overlap")) if plan.get(key)]
    own = plan.get("gpu")  # of a prefill pool
    on = [f"on {own if isinstance(own, str) else own.get('name') or own.get('base', 'its own GPU')}"] if own else []
    return f"{plan['dp']:,}x " + " ".join([*degrees, *switches, *on])


def pools_text(plan: Plain) -> str:
    return f"{split_text(plan['prefill'])} > {split_text(plan)}" if "prefill" in plan else split_text(plan)


def has_answers(serve: Plain) -> bool:
    return "output_len" in serve or "trace" in serve


def cell(row: Plain, key: str, scale: float = 1) -> str:
    return figure(row[key] * scale) if key in row else ""


def answer_text(result: Plain, title: str, more: Mapping[str, str]) -> str:
    plan, serve = result["job"]["plan"], result["job"]["serve"]
    batch = f"batches of up to {counted(serve['max_batch_size'], 'request')} and {serve['max_batch_tokens']:,} tokens"
    polls = [f"polling every {serve['poll_steps']} steps"] if serve.get("poll_steps", 1) > 1 else []
    lines = [(title, [f"{pools_text(plan)} on {counted(result['gpus'], 'GPU')}", batch, *polls])]
    if not result["fits"]:
        lines.append(("Memory", [f"DOES NOT FIT: each GPU lacks {figure(result['shortfall_gib'])} GiB"]))
        lines += [("Would fit" if index == 0 else "", [fix]) for index, fix in enumerate(result["would_fit"])]
        return "\n".join(listing(items, ", ", label, 12) for label, items in lines)
    generates = has_answers(serve)
    rates = [f"{figure(result['output_tokens_per_s'])} output tokens/s"] if generates else []
    rates.append(f"{figure(result['requests_per_s'])} requests/s")
    one, many = ("token", "output tokens") if generates else ("request", "requests")
    rates += [f"saturates at {figure(result['max_requests_per_s'])}"] if "max_requests_per_s" in result else []
    lines.append(("OVERLOADED" if result["overloaded"] else "Serves", rates))
    if peak := result.get("peak"):
        statistic = serve.get("limits_on", "mean")
        times = [f"{statistic} {name.upper()} {duration(peak[f'{name}_s'])}" for name in ("ttft", "tpot")]
        lines.append(("Peak", [f"{figure(peak['requests_per_s'])} requests/s from {peak['start_s']:,.0f} s", *times]))
    if tiers := result.get("tier_hit_rates"):
        from_host = [f"{tiers['host']:.0%} from the host"] if serve.get("kv_offload_gb") else []
        lines.append(("Cache hits", [f"{tiers['gpu']:.0%} of prompt tokens on the GPUs", *from_host]))
    room = [f"KV cache for {result['most_requests']:,} requests a replica"] if result["kv_gib_per_request"] else []
    lines.append(("Memory", [f"fits: {figure(result['weights_gib'])} GiB of weights a GPU", *room]))
    lines += [(label, [text]) for label, text in more.items()]
    costs = {"usd_per_hour": "${} an hour", "usd_per_million_tokens": "${} a million " + many}
    spent = [text.format(figure(result[key])) for key, text in costs.items() if key in result]
    spent += [f"{figure(result['energy_j_per_token'])} J a {one}"] if "energy_j_per_token" in result else []
    if "tokens_per_s_per_mw" in result:
        spent.append(f"a megawatt for {figure(result['tokens_per_s_per_mw'])} {many}/s")
    if "carbon_kg_per_million_tokens" in result:
        spent.append(f"{figure(result['carbon_kg_per_million_tokens'])} kg of CO2 a million")
    lines += [("Costs" if "usd_per_hour" in result else "Energy", spent)] if spent else []
    if pool := result.get("prefill_pool"):
        ratio = f"balanced at {figure(pool['best_ratio'])} to 1 replicas"
        gpus = counted(pool["gpus"], "GPU")
        lines.append(("Prefill", [gpus, f"KV transfer {duration(pool['transfer_s'])}", ratio]))
    return "\n".join(listing(items, ", ", label, 12) for label, items in lines)


def _times(result: Plain) -> str:
    rows = [["", "mean", "likely range", "p50", "p90", "p99"]]
    for name, label in (("ttft", "first token (TTFT)"), ("tpot", "each later (TPOT)")):
        if result[f"{name}_s"]:
            likely = " - ".join(map(duration, result[f"{name}_range_s"]))
            tails = (duration(result[f"{name}_{statistic}_s"]) for statistic in rows[0][3:])
            rows.append([label, duration(result[f"{name}_s"]), likely, *tails])
    return table([*rows, ["whole request", duration(result["latency_s"]), "", "", "", ""]], "<>>>>>")


def router_rows(result: Plain) -> list[dict[str, str]]:
    rows = []
    for router in result.get("routers", ()):
        row = {"router": router["routing"], "cache hits": f"{router['prefix_hit_rate']:.0%}"}
        for name, key in (("mean TTFT", "ttft_s"), ("p90 TTFT", "ttft_p90_s")):
            row[name] = "overloaded" if router["overloaded"] else duration(router[key])
        row["mean TPOT"] = duration(router["tpot_s"])
        rows.append(
            row | ({"saturates at": cell(router, "max_requests_per_s")} if "max_requests_per_s" in router else {})
        )
    return rows


def _routers(result: Plain) -> str:
    rows = router_rows(result)
    return f"These replicas behind each router\n{keyed_table(rows, 'router')}" if rows else ""


def _spending(result: Plain) -> str:
    times_s, joules = result["phase_gpu_s_per_token"], result.get("phase_j_per_token", {})
    rows = [
        {"steps": phase, "time": f"{share:.1%}", "J/token": cell(joules, phase)}
        for phase, time_s in times_s.items()
        if (share := time_s / sum(times_s.values())) >= 0.0005
    ]
    shares = sorted(result["time_shares"].items(), key=lambda each: -each[1])
    causes = [f"{CAUSES[cause]} {share:.0%}" for cause, share in shares if share >= 0.005]
    return f"Where the GPUs' time goes\n{keyed_table(rows, 'steps')}\n{listing(causes, ', ', '  when busy:', 13)}"


def _growth(result: Plain) -> str:
    speeds = {"tok/s/user": "tokens_per_s_per_user", "tok/s": "tokens_per_s"}
    rows = [
        {"context": f"{rate['context']:,}"} | {name: cell(rate, key) for name, key in speeds.items()}
        for rate in result["decode_rates"]
    ]
    return f"Plain decode steps, as the context grows\n{keyed_table(rows)}" if rows else ""


def _memory(result: Plain) -> str:
    return listing([f"{name} {figure(result[key])} GiB" for name, key in MEMORY_PARTS.items()], ", ", "Each GPU", 12)


def _capacity(result: Plain) -> str:
    if not result["kv_gib_per_request"]:  # an encoder has no cache
        return ""
    holds = [f"{result['most_requests']:,} of these requests"]
    holds += [f"the cache of one with {result['longest_context']:,} tokens"] if "longest_context" in result else []
    lines = [
        listing(holds, ", or ", "A replica", 12),
        listing([f"{result['kv_cache_tokens']:,} tokens a replica, as the engine logs it"], "", "KV cache", 12),
    ]
    if traffic := result.get("kv_traffic_bytes"):
        moved = [f"{name.replace('_', ' ')} {byte_size(size)}" for name, size in traffic.items()]
        lines.append(listing(moved, ", ", "KV/request", 12))
    return "\n".join(lines)

"""From the fields of a job's `serve` section to its load."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.io.limits import MAX_TOKENS
from flopcast.job.schema import Serve
from flopcast.models.media import Fed
from flopcast.workloads.serving.loads import REQUESTS_PER_CLIENT, Lengths, Load, drawn_hits
from flopcast.workloads.serving.request_traces import peak_of, read_trace
from flopcast.workloads.serving.sessions import Sessions

PAUSING_SESSIONS = 3  # for each client of a closed loop, so that most of its run has all of them
_EXAMPLES = {"input_len": "--input-len 2k", "output_len": "--output-len 256"}
_DRAWN = "input_len output_len length_spread length_distribution requests shared_prefix_len prefix_groups turns"


def resolved_load(serve: Serve, fed: Fed, notes: Notes) -> tuple[Serve, Load]:
    """Under `concurrency: max`, the count of requests is left until the batch is known."""
    given = [name for name in ("concurrency", "rate", "trace") if getattr(serve, name) is not None]
    if len(given) > 1:
        raise InputError(f"serve.{given[1]}: {' and '.join(given)} each set the load; give one of them.")
    if not fed.model.generates and (serve.output_len or 1) > 1:
        way_out = "leave it out, or name a class that generates in model.architectures"
        raise InputError(f"serve.output_len: the model gives embeddings or scores, and no tokens; {way_out}.")
    for name in ("prefix_hit_rate", "shared_prefix_len", "kv_offload_gb"):
        if getattr(serve, name) and not fed.model.has_kv_cache:
            raise InputError(f"serve.{name}: an encoder has no KV cache to keep a prefix in; leave it out.")
    if (serve.turns or 1) > 1 and not fed.model.generates:
        raise InputError("serve.turns: the model gives embeddings or scores, and no answers; leave it out.")
    if serve.prefix_hit_rate and serve.prefix_caching is False:
        raise InputError("serve.prefix_hit_rate: serve.prefix_caching is off, so nothing is cached; leave one out.")
    serve, load = _from_trace(serve, serve.trace, fed, notes) if serve.trace is not None else _drawn(serve, fed, notes)
    longest, model_limit = load.longest[1], fed.model.max_seq_len
    if serve.max_model_len is None and longest > MAX_TOKENS:
        problem = f"a prompt and its answer reach {longest:,} tokens, past the limit of {MAX_TOKENS:,}"
        raise InputError(f"serve.input_len: {problem}; shorten them, or give serve.max_model_len.")
    last_turn = load.lengths.prompt + load.lengths.output + (load.lengths.prompt - (serve.input_len or 0) - fed.tokens)
    needed = longest if load.trace else min(longest, round(last_turn))
    # Where only the tail of the lengths passes the model's limit, that limit cuts it.
    limit = serve.max_model_len or (model_limit if model_limit and needed <= model_limit < longest else longest)
    if limit < min(needed, longest):
        raise InputError(f"serve.max_model_len: {limit} is less than a request of {needed} tokens; raise it.")
    if longest > limit:
        notes.warn(f"Requests would reach {longest:,} tokens, and are cut to serve.max_model_len {limit:,}.")
    if load.reuses:
        serve = structs.replace(serve, prefix_caching=notes.default("serve.prefix_caching", serve.prefix_caching, True))
    elif serve.prefix_caching:  # which is the default, so a resolved job has it only if prefixes are shared
        serve = structs.replace(serve, prefix_caching=None)
    hit_rate = serve.prefix_hit_rate or load.best_hit_rate
    return serve, load._replace(lengths=load.lengths._replace(limit=limit), best_hit_rate=hit_rate)


def _from_trace(serve: Serve, path: str, fed: Fed, notes: Notes) -> tuple[Serve, Load]:
    for name in _DRAWN.split():
        if getattr(serve, name) is not None:
            raise InputError(f"serve.{name}: the trace already gives the requests; leave it out.")
    reasons = {
        "the model has no KV cache": not fed.model.has_kv_cache,
        "serve.prefix_caching is off": serve.prefix_caching is False,
        "serve.prefix_hit_rate gives the hits": serve.prefix_hit_rate is not None,
    }
    trace = read_trace(path, notes, no_reuse=next((reason for reason, holds in reasons.items() if holds), ""))
    outputs = trace.outputs if fed.model.generates else np.ones_like(trace.outputs)
    trace = trace._replace(prompts=trace.prompts + fed.tokens, outputs=outputs)
    if serve.prefix_hit_rate:
        cached = drawn_hits(trace.prompts, serve.prefix_hit_rate, serve.seed or 0)
        trace = trace._replace(reusable=cached, cached=cached)
    notes.assume("trace", f"{len(trace.prompts):,} requests over {trace.arrivals_s[-1]:,.1f} s", trace.clock)
    lengths = Lengths(float(trace.prompts.mean()), float(trace.outputs.mean()), generates=fed.model.generates)
    load = Load(lengths, serve.seed or 0, len(trace.prompts), trace=trace, peak=peak_of(trace, serve.max_ttft_s or 0.0))
    if trace.reusable is not None:
        load = load._replace(best_hit_rate=float(trace.reusable.sum() / trace.prompts.sum()))
    if trace.prefixes is not None:
        load = load._replace(reuses=True, sessions=Sessions(*trace.prefixes.common_prefixes()))
    return serve, load


def _drawn(serve: Serve, fed: Fed, notes: Notes) -> tuple[Serve, Load]:
    lengths_needed = ("input_len", "output_len") if fed.model.generates else ("input_len",)
    if missing := [name for name in lengths_needed if getattr(serve, name) is None]:
        flags = " ".join(_EXAMPLES[name] for name in missing)
        raise InputError(f"serve.{missing[0]}: missing; add it to the job, or pass {flags} or a --trace.")
    filled: dict[str, Any] = {}

    def fill(name: str, default: object, why: str = "") -> Any:
        return filled.setdefault(name, notes.default(f"serve.{name}", getattr(serve, name), default, why))

    is_lognormal = serve.length_distribution == "lognormal"
    spread = fill("length_spread", 1.0 if is_lognormal else 0.0)
    if spread and fill("length_distribution", "uniform") == "uniform" and spread > 1:
        raise InputError(f"serve.length_spread: {spread:g} would make lengths negative; use lognormal, or at most 1.")
    sessions = _sessions(serve, fill)
    if spread or serve.rate or sessions.groups > 1 or sessions.think_s or serve.routing == "random":
        fill("seed", 0)
    clients = None if serve.rate or serve.concurrency == "max" else fill("concurrency", 1)
    if clients:
        each = max(ceil(REQUESTS_PER_CLIENT / sessions.turns), PAUSING_SESSIONS if sessions.think_s else 1)
        fill("requests", clients * sessions.turns * each)
    elif serve.rate and serve.requests is None:
        notes.assume("serve.requests", "no end", "a steady state")
    serve = structs.replace(serve, **filled)
    limits_tail = serve.limits_on in ("p95", "p99") and bool(serve.max_ttft_s or serve.max_tpot_s)
    message, output = (serve.input_len or 1) + fed.tokens - sessions.prefix, serve.output_len or 1
    prompt = sessions.prompt(message, output, (sessions.turns - 1) / 2)
    lengths = Lengths(prompt, output, spread, is_lognormal, generates=fed.model.generates)
    load = Load(
        lengths, serve.seed or 0, serve.requests, clients, serve.rate, limits_tail=limits_tail, sessions=sessions
    )
    if (sessions.prefix or sessions.turns > 1) and serve.prefix_caching is not False:
        load = load._replace(reuses=True, best_hit_rate=1 - max(1, message) / prompt)
    return serve, load


def _sessions(serve: Serve, fill: Callable[[str, object], Any]) -> Sessions:
    prefix, turns = serve.shared_prefix_len or 0, serve.turns or 1
    if prefix > (serve.input_len or 1):
        problem = f"{prefix:,} is more than serve.input_len {serve.input_len:,}, which includes it"
        raise InputError(f"serve.shared_prefix_len: {problem}; give the whole prompt's length there.")
    if serve.prefix_hit_rate and (prefix or turns > 1):
        field = "shared_prefix_len" if prefix else "turns"
        raise InputError(f"serve.prefix_hit_rate: with serve.{field} the hits are simulated; leave one of them out.")
    groups = fill("prefix_groups", 1) if prefix else 1
    return Sessions(prefix, groups, turns, fill("think_time_s", 0.0) if turns > 1 else 0.0)

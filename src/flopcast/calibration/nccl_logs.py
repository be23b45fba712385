"""The output of nccl-tests and rccl-tests, as it leaves mpirun, srun or a paste, and a measured run for each row."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.hardware.devices import catalogue_part
from flopcast.io.files import Document
from flopcast.job.kernels import CollectiveKind

Status = Literal["ok", "failed", "truncated"]

_LONGEST_LINE = 2000
_LAUNCHER_PREFIX = re.compile(r"^ *(\[\d+,\d+\]<std(out|err)>:|\d+: )", re.MULTILINE)
# With NCCL_DEBUG set, these lines can land in the middle of a row.
_DEBUG_LINE = re.compile(r"(?<!\S)\S{1,100}:\d+:\d+ \[\d+\] NCCL INFO .*\n")
_NUMBER = r"\d+(?:\.\d*)?(?:e[+-]?\d+)?"
_CHECK = rf"(?:N/A|{_NUMBER}\*?)"
_ROW_START = r"(?<![\w.])(?P<size>\d{1,20})\s+(?P<count>\d{1,20})\s+(?P<type>half|double|(?:b?float|u?int|fp?8)\w*)\s"
_ROW = re.compile(
    rf"{_ROW_START}\s*(?:(?P<redop>[a-z]+)\s+)?(?:(?P<root>-?\d{{1,9}})\s+)?"
    rf"(?P<time>{_NUMBER})\s+(?P<algbw>{_NUMBER})\s+(?P<busbw>{_NUMBER})\s+(?P<check>{_CHECK})"
    rf"(?P<statistics>(?:\s+{_NUMBER}){{4}}(?=(?:\s+{_CHECK}){{8}}))?"  # -I 1 adds four statistics after each half
    rf"(?:\s+{_NUMBER}){{3}}\s+(?P<in_place_check>{_CHECK})(?!\S)",
    re.ASCII,
)
_DEVICE = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d{1,3})\s+\[.*?\](.*)"
)
_START = re.compile(r"# *(nThread \d+ nGpus|Collective test starting)")
_END = re.compile(r"Out of bounds values|Avg bus bandwidth")
_TEST_FAILURE = r"Test (NCCL|CUDA|HIP) failure|: Test failure"
_FAILURE = re.compile(rf"({_TEST_FAILURE}).*|Out of bounds values.*FAILED|nccl\w+Error.*|CUDA error.*")
_PROGRAMS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoallv": "alltoallv",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "hypercube")},
}
_ROUNDING_GB_S = 0.005  # bandwidths have two decimals
USUAL_GPUS_PER_NODE = 8
_LAUNCH_BOUND_BYTES = 2**24  # about 100 us over NVLink


class NcclRow(NamedTuple):
    line: int
    size_bytes: int
    time_us: float  # out of place


class NcclLog(Struct, frozen=True, kw_only=True):
    """One run of a test. What the log does not settle is None."""

    op: str | None
    gpus: int | None
    nodes: int | None
    device_name: str | None
    gpus_per_thread: int | None
    rows: list[NcclRow]
    status: Status
    problem: str  # why its times cannot be used, if they cannot


def is_nccl_log(text: str) -> bool:
    return any(_START.search(line) or _ROW.search(line) or re.search(_TEST_FAILURE, line) for _, line in _lines(text))


def parse_nccl_logs(text: str, file_name: str = "") -> list[NcclLog]:
    """Each test in a log. The file's name only chooses between ops that print the same rows."""
    return [_log(lines, file_name) for lines in _tests(text)]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    start = ""
    for number, line in enumerate(text.split("\n"), 1):
        line = _LAUNCHER_PREFIX.sub("", line[:_LONGEST_LINE]) + "\n"
        line = start + (_DEBUG_LINE.sub(" ", line) if "NCCL INFO" in line else line)
        start = "" if line.endswith("\n") else line.strip()[:_LONGEST_LINE] + " "
        if not start:
            yield number, line


def _tests(text: str) -> list[list[tuple[int, str]]]:
    """A script may run several tests into one file."""
    tests: list[list[tuple[int, str]]] = [[]]
    has_begun = has_ended = False
    for number, line in _lines(text):
        is_row = bool(_ROW.search(line))
        is_heading = "busbw" in line or "_perf " in line
        if (has_begun and _START.search(line)) or (has_ended and (is_row or is_heading) and "concluded" not in line):
            tests.append([])
            has_begun = has_ended = False
        tests[-1].append((number, line))
        has_begun |= is_row or "Using devices" in line or bool(_FAILURE.search(line))
        has_ended |= has_begun and bool(_END.search(line))
    return [each for each in tests if is_nccl_log("".join(line for _, line in each))] or tests[:1]


def _log(lines: list[tuple[int, str]], file_name: str) -> NcclLog:
    text = "".join(line for _, line in lines)
    rows = {number: row for number, line in lines if (row := _ROW.search(line))}
    devices = {int(each[1]): each for _, line in lines if (each := _DEVICE.search(line))}
    listed = max(devices, default=-1) + 1
    op = _named_op(text) or _op_of_rows([*rows.values()], text, listed, file_name)
    gpus = _gpus(op, [*rows.values()], listed)
    names = {each[5].strip() for each in devices.values()}
    status, problem = _status(lines, rows)
    return NcclLog(
        op=op,
        gpus=gpus,
        nodes=_nodes(devices, gpus),
        device_name=" and ".join(sorted(names)) or None,
        gpus_per_thread=int(driven[1]) if (driven := re.search(r"nGpus (\d{1,6})", text)) else None,
        rows=[NcclRow(number, int(row["size"]), float(row["time"])) for number, row in rows.items()],
        status=status,
        problem=problem or _odd_layout(devices, gpus) or _odd_clock(text),
    )


def _status(lines: list[tuple[int, str]], rows: dict[int, re.Match[str]]) -> tuple[Status, str]:
    for number, line in lines:
        if failure := _FAILURE.search(line):
            return "failed", f"the test failed (line {number}: {quoted(failure[0].strip())})"
    # Where a row of -I 1 is cut short, its statistics would pass for the second half.
    if any("i_p99" in line for _, line in lines):
        rows = {number: row for number, row in rows.items() if row["statistics"]}
    for number, row in rows.items():
        # New logs count wrong values. Old ones give the largest error, with a star where it is too large.
        if any(each != "N/A" and ("*" in each or float(each) >= 1) for each in (row["check"], row["in_place_check"])):
            return "failed", f"the test failed (line {number} counts wrong values)"
    if cut := [number for number, line in lines if number not in rows and re.search(_ROW_START, line)]:
        return "truncated", f"the log is truncated (line {cut[0]} is not a whole row)"
    if not rows:
        return "truncated", "the log is truncated (it has no rows of times)"
    if not any(_END.search(line) for number, line in lines if number > max(rows)):
        return "truncated", f"the log is truncated (no summary follows the last row, line {max(rows)})"
    return "ok", ""


def _named_op(text: str) -> str | None:
    named = {_PROGRAMS.get(each.replace("_", "")) for each in re.findall(r"\b([a-z_]{1,20})_perf\b", text)}
    return named.pop() if len(named) == 1 else None


def _op_of_rows(rows: list[re.Match[str]], text: str, listed_gpus: int, file_name: str) -> str | None:
    if not rows:
        return None
    row = max(rows, key=lambda each: float(each["algbw"]))
    sums, is_rooted = row["redop"] not in (None, "none"), int(row["root"] or -1) >= 0
    is_split = _shares(row) > 1
    if is_rooted and sums:
        return "reduce"
    if is_rooted:
        return "gather or scatter" if is_split else "broadcast"
    if sums and is_split:
        return "reduce_scatter"
    if is_split:
        pair = ("all_gather", "all_to_all")
        if row["redop"] is None and "busbw" in text:  # old all-to-all logs leave that column blank; all-gather has none
            return pair["redop" in text]
    elif float(row["busbw"]) > float(row["algbw"]):
        return "all_reduce"
    elif listed_gpus > 2:
        return "send_recv"
    else:
        pair = ("all_reduce", "send_recv")  # on two GPUs their busbw is the same
    if row["check"] != "N/A":  # the second of each pair cannot run in place, so that half goes unchecked
        return pair[row["in_place_check"] == "N/A"]
    letters = re.sub("[^a-z]", "", Path(file_name).name.lower())
    named = [op for op in pair if op.replace("_", "") in letters]
    return named[0] if len(named) == 1 else None


def _shares(row: re.Match[str]) -> int:
    """Ops that split their buffer give one rank's share as the count."""
    bits = re.search(r"\d+", row["type"])
    width_bits = int(bits[0][:2]) if bits else {"half": 16, "double": 64}.get(row["type"], 32)
    return 8 * int(row["size"]) // max(1, int(row["count"]) * width_bits)


def _gpus(op: str | None, rows: list[re.Match[str]], listed_gpus: int) -> int | None:
    """The rows come first, since the list of ranks may be abridged."""
    if (shares := max(map(_shares, rows), default=0)) > 1:
        return shares
    fastest = max(rows, key=lambda each: float(each["algbw"]), default=None)
    if op != "all_reduce" or fastest is None or (algbw := float(fastest["algbw"])) < 0.1:
        return listed_gpus or None
    # busbw = algbw x 2 (n - 1) / n, as nccl-tests' PERFORMANCE.md has it.
    ratios = ((float(fastest["busbw"]) + slack) / (algbw - slack) for slack in (-_ROUNDING_GB_S, _ROUNDING_GB_S))
    least, most = (2 / (2 - ratio) if ratio < 2 else math.inf for ratio in ratios)
    if least <= listed_gpus <= most:
        return listed_gpus
    return math.ceil(least) if most < math.inf and math.ceil(least) == math.floor(most) else None


def _nodes(devices: dict[int, re.Match[str]], gpus: int | None) -> int | None:
    hosts = {each[3] for each in devices.values()}
    if not gpus or not devices:
        return None
    if len(devices) == gpus:
        return len(hosts)
    # In an abridged list, the last rank sits on the last device of its node.
    per_node = int(devices[gpus - 1][4]) + 1 if gpus - 1 in devices else 0
    return gpus // per_node if per_node > 1 and gpus % per_node == 0 else None


def _odd_clock(text: str) -> str:
    has_host_times = re.search(r"cputime\s+algbw", text)
    return "it reports the host's time to launch (-C 1), not the collective's" if has_host_times else ""


def _odd_layout(devices: dict[int, re.Match[str]], gpus: int | None) -> str:
    if len({each[2] for each in devices.values()}) > 1:
        return "its ranks are split into groups, which run side by side"
    if len(devices) == gpus and len(set(Counter(each[3] for each in devices.values()).values())) > 1:
        return "its nodes hold different numbers of ranks"
    return ""


def nccl_runs(text: str, name: str, fields: Mapping[str, Any], unusable: list[str], notes: Notes) -> Iterator[Document]:
    """The runs of each sound test. The reason for leaving out any other goes into `unusable`."""
    logs = parse_nccl_logs(text, name)
    for index, log in enumerate(logs, 1):
        where = name if len(logs) == 1 else f"{name}, test {index}"
        op, rows = fields.get("kernel.op", log.op), [row for row in log.rows if row.size_bytes]
        if problem := log.problem or _nothing_to_forecast(log, op, bool(rows)):
            unusable.append(f"{where}: {problem}")
            continue
        job = _job(log, where, fields, notes)
        if (log.gpus_per_thread or 1) > 1 and rows[0].size_bytes < _LAUNCH_BOUND_BYTES:
            notes.warn(
                f"{where}: one thread launched on {log.gpus_per_thread} GPUs in turn, which slows small sizes as no "
                "training job does; run a process for each GPU (-g 1)."
            )
        for row in rows:
            kernel = job["kernel"] | {"bytes": row.size_bytes}
            label = f"{kernel['op']}-{kernel['gpus']}gpu-{row.size_bytes}"
            run = {"label": label, "job": job | {"kernel": kernel}, "measured": {"time_s": row.time_us / 1e6}}
            yield Document(f"{name}, line {row.line}", run)


def _nothing_to_forecast(log: NcclLog, op: object, has_rows: bool) -> str:
    if op is not None and op == log.op and op not in get_args(CollectiveKind):
        return f"it times {op}, which flopcast does not forecast"
    if log.gpus == 1:
        return "it ran on one GPU, so nothing crossed a link"
    return "" if has_rows else "every row has size 0"


def _job(log: NcclLog, where: str, fields: Mapping[str, Any], notes: Notes) -> dict[str, Any]:
    gpu = catalogue_part(log.device_name or "")
    if gpu is None and fields.keys().isdisjoint({"system.gpu", "system.gpu.base"}):
        cause = f"{quoted(log.device_name)} is not in the catalogue" if log.device_name else "it does not name its GPU"
        raise InputError(f"{where}: {cause}; pass --gpu with a name from `flopcast list gpus`, or a file of figures.")
    kernel = {"op": fields.get("kernel.op", log.op), "gpus": fields.get("kernel.gpus", log.gpus)}
    for key, what, example in (("op", "which collective ran", "all_gather"), ("gpus", "how many GPUs took part", 64)):
        if kernel[key] is None:
            raise InputError(f"{where}: it does not show {what}; say so, as in --set kernel.{key}={example}.")
    system: dict[str, Any] = {"gpu": gpu}
    if log.gpus and log.nodes:
        if (per_node := log.gpus // log.nodes) > USUAL_GPUS_PER_NODE:
            system["gpus_per_node"] = per_node
        if log.nodes > 1:
            kernel["gpus_per_node_used"] = per_node
    elif "kernel.gpus_per_node_used" not in fields:
        notes.assume("kernel.gpus_per_node_used", "whole nodes", f"{where} does not list every rank")
    if log.nodes != 1 and fields.keys().isdisjoint({"system.scale_out", "system.tiers", "system.instance"}):
        notes.assume("system.scale_out", "the GPU's usual network, between nodes", "a log does not name it")
    return {"system": system, "software": "nccl", "kernel": kernel}

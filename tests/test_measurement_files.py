"""Reading measured runs, logs of nccl-tests and tables of GEMM timings."""

import json
import math

import pytest
from helpers import job

import flopcast
from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.calibration.cases import read_cases
from flopcast.calibration.nccl_logs import parse_nccl_logs
from flopcast.hardware.devices import catalogue_part

H100 = {"system.gpu": "h100"}
RUN = {"job": job(dp=8), "measured": {"step_time_s": 3.5}}


@pytest.fixture
def read(tmp_path):
    def read(content, fields=None, notes=None, name="data"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cases([tmp_path / name], fields or {}, notes or Notes())

    return read


def nccl_log(op="all_reduce", gpus=16, per_node=8, device="NVIDIA H100 80GB HBM3", checked=True):
    """Times of 20 us + size / (100 GB/s), printed by the rules of nccl-tests' PERFORMANCE.md."""
    part = (gpus - 1) / gpus
    redop, root, factor, shares = {
        "all_reduce": ("sum", -1, 2 * part, 1),
        "all_gather": ("none", -1, part, gpus),
        "reduce_scatter": ("sum", -1, part, gpus),
        "all_to_all": ("none", -1, part, gpus),
        "send_recv": ("sum", -1, 1, 1),
        "broadcast": ("none", 0, 1, 1),
        "reduce": ("sum", 0, 1, 1),
        "gather": ("none", 0, part, gpus),
    }[op]
    wrong = "0" if checked else "N/A"
    in_place = "N/A" if op in ("all_to_all", "send_recv") else wrong
    lines = ["# nThread 1 nGpus 1 minBytes 1 maxBytes 1073741824 step: 1024(factor)", "# Using devices"]
    for rank in range(gpus if device else 0):
        lines.append(f"#  Rank {rank} Group 0 Pid 7 on host{rank // per_node} device {rank % per_node} [0x1b] {device}")
    lines.append("#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    for size in (0, 2**20, 2**30):
        time_us = 20 + size / 1e5
        timing = f"{time_us:.1f} {size / time_us / 1e3:.2f} {factor * size / time_us / 1e3:.2f}"
        lines.append(f"  {size} {size // 4 // shares} float {redop} {root} {timing} {wrong} {timing} {in_place}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 80.1", ""])


def test_every_sample_log_reads_as_expected(shared):
    folder = shared / "samples" / "nccl-tests"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        (log,) = parse_nccl_logs((folder / name).read_text())
        assert (log.op, log.gpus, len(log.rows)) == (expected["op"], expected["gpus"], expected["rows"])
        assert log.rows[-1][1:] == (expected["last_bytes"], expected["last_time_us"])
        assert log.status == ("failed" if expected.get("validation") == "FAILED" else "ok")
        if log.status == "ok":
            fields = {} if log.device_name else {"system.gpu": name.split("-")[0]}
            system = flopcast.predict(read_cases([folder / name], fields, Notes())[-1].job).job.system
            # A log without its ranks has no nodes of its own; the GPU's usual node then gives them.
            assert expected["nodes"] in (None, math.ceil(system.gpus / system.gpus_per_node))
        assert log.nodes == (expected["nodes"] if log.device_name else None)


@pytest.mark.parametrize(
    "op", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast", "reduce"]
)
def test_the_op_follows_from_the_rows(read, op):
    small, large = read(nccl_log(op, gpus=16, per_node=4))
    assert large.job["system"] == {"gpu": "h100-sxm"}
    assert large.job["kernel"] == {"op": op, "gpus": 16, "gpus_per_node_used": 4, "bytes": 2**30}
    assert (small.measured, large.measured) == ({"time_s": 30.5e-6}, {"time_s": pytest.approx(10757.4e-6)})
    assert small.place.endswith("line 21")


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("gpus", [2, 8, 64])
def test_the_gpu_count_follows_from_the_rows(read, op, gpus):
    assert read(nccl_log(op, gpus, device=None), H100)[0].job["kernel"] | {"bytes": 0} == {
        "op": op,
        "gpus": gpus,
        "bytes": 0,
    }


@pytest.mark.parametrize(
    ("log", "fields", "question"),
    [
        (nccl_log(device=None), {}, "does not name its GPU; pass --gpu"),
        (nccl_log(device="NVIDIA A30"), {}, "'NVIDIA A30' is not in the catalogue; pass --gpu"),
        (nccl_log("all_gather", checked=False), {}, "--set kernel.op="),
        (nccl_log(gpus=1024, device=None), H100, "--set kernel.gpus="),
        (nccl_log("gather"), {}, "gather or scatter, which flopcast does not forecast"),
        (nccl_log(gpus=12), {}, "different numbers of ranks"),
        (nccl_log().replace("Rank 1 Group 0", "Rank 1 Group 1"), {}, "split into groups"),
    ],
    ids=["no gpu", "other gpu", "op", "gpus", "gather", "uneven", "groups"],
)
def test_what_a_log_does_not_settle_is_never_guessed(read, log, fields, question):
    with pytest.raises(InputError, match=question):
        read(log, fields)


def test_a_name_or_a_field_settles_the_op(read):
    log = nccl_log("all_gather", checked=False)
    assert read(log, name="AllToAll-2nodes.txt")[0].job["kernel"]["op"] == "all_to_all"
    assert read(log, {"kernel.op": "all_gather"})[0].job["kernel"]["op"] == "all_gather"


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda log: log.replace("0 OK", "3 FAILED"), "failed"),
        (lambda log: log.replace(" 0\n# Out", " 12\n# Out"), "failed"),
        (lambda log: log.partition("  1048576")[0] + "host0: Test NCCL failure common.cu:958 'timeout'", "failed"),
        (lambda log: "host0: Test CUDA failure common.cu:892 'out of memory'", "failed"),
        (lambda log: log.partition("# Out")[0], "truncated"),
        (lambda log: log.partition("# Out")[0][:-20], "truncated"),
        (lambda log: log.partition("#  size")[0], "truncated"),
    ],
)
def test_a_failed_or_truncated_log_gives_no_cases(read, tmp_path, spoil, verdict):
    with pytest.raises(InputError, match=f"bad.log: the (test|log is) {verdict}"):
        read(spoil(nccl_log()), name="bad.log")
    notes = Notes()
    assert len(read_cases([tmp_path / "bad.log", RUN], {}, notes)) == 1
    assert [verdict in each and "left out" in each for each in notes.warnings] == [True]


def test_several_tests_in_one_log_under_a_launcher(read):
    text = nccl_log("all_gather").partition("# Out")[0] + nccl_log("all_reduce") + nccl_log("reduce_scatter", 8)
    text = text.replace(" 30.5 ", " host0:41:41 [0] NCCL INFO Launch mode Parallel\n 30.5 ", 3)
    notes = Notes()
    cases = read("".join(f"[1,0]<stdout>:{line}\r\n" for line in text.splitlines()), notes=notes)
    found = [(each.job["kernel"]["op"], each.job["kernel"]["gpus"]) for each in cases]
    assert found == [("all_reduce", 16)] * 2 + [("reduce_scatter", 8)] * 2
    assert "test 1: the log is truncated" in notes.warnings[0]


def test_warnings_about_a_log(read):
    notes = Notes()
    read(nccl_log().replace("nGpus 1", "nGpus 8"), {"system.gpu": "a100"}, notes)
    assert "one thread launched on 8 GPUs" in notes.warnings[0]
    assert "measured on h100-sxm, but --gpu replaces that with a100" in notes.warnings[1]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100-sxm-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("Tesla V100-SXM2-32GB", "v100-sxm-32gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA A100-PCIE-40GB", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA L40", None),
        ("Tesla T4", "t4"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA A10", None),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H20-3e", None),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA GB10", "gb10"),
        ("NVIDIA GeForce RTX 3090", "rtx-3090"),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", None),
    ],
)
def test_device_names(name, part):
    assert catalogue_part(name) == part


@pytest.mark.parametrize(
    "content",
    [
        "m,k,n,time_s\n4096,1024,2000,0.00125\n",
        "\ufeffN, M, K, latency_ms\r\n2000, 4096, 1024, 1.25\r\n\r\n",
        "Timings of 3 May\n\nM;K;N;Time (µs)\n4.096;1 024;2000;1.250,0\n",
        "m;k;n;time [ms]\n4096;1024;2000;1,250\n",
        "m\tk\tn\tmin_ms\tmedian_ms\n4k\t1k\t2000\t1\t1.25\n".encode("utf-16"),
        'm,k,n,time_us\n"4,096",1024.0,2000,"1,250.0"\n',
        "| m | k | n | TFLOP/s |\n|---|---|---|---|\n| 4096 | 1024 | 2000 | 13.4217728 |\n",
    ],
)
def test_gemm_tables_as_people_save_them(read, content):
    (case,) = read(content, H100)
    assert case.job == {"system": {"gpu": "h100"}, "kernel": {"op": "gemm", "m": 4096, "k": 1024, "n": 2000}}
    assert case.measured == {"time_s": pytest.approx(1.25e-3)}


def test_optional_gemm_columns(read):
    notes = Notes()
    text = "m,k,n,dtype,gpu,sustained,batch,ms\n8.000,16,16,torch.float16,NVIDIA L4,yes,2,1\n4.096,16,16,,a100,,2,1\n"
    first, second = read(text, notes=notes)
    kernel = {"op": "gemm", "m": 8000, "k": 16, "n": 16, "dtype": "fp16", "sustained": True}
    assert first.job == {"system": {"gpu": "l4"}, "kernel": kernel}
    assert second.job["kernel"].keys() == {"op", "m", "k", "n"}
    assert "not read: batch" in notes.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,k,n,time\n8,8,8,1\n", "'time' has no unit; name it time_s, time_ms or time_us"),
        ("m,k,n\n8,8,8\n", "no column holds a time"),
        ("m,k,n,fwd_time_ms,bwd_time_ms\n8,8,8,1,2\n", "both 'fwd_time_ms' and 'bwd_time_ms'"),
        ("m,k,n,m,ms\n8,8,8,8,1\n", "line 1: the column 'm' is given twice"),
        ("m,k,n,ms\n", "no rows"),
        ("title\nm,k,n,ms\n8,8,8,1\n8,8,8,NaN\n", "line 4: ms: 'NaN' is not a number"),
        ("m,k,n,ms\n8,8,8,0\n", "line 2: ms: '0' is not above zero"),
        ("m,k,n,tflops\n8,8,8,-3\n", "line 2: tflops: '-3' is not above zero"),
        ("m,k,n,ms\n8,8.5,8,1\n", "line 2: k: 8.5 is not a whole number"),
        ("m,k,n,ms\n8,8,8\n", "line 2: ms: is empty"),
        ("m,k,n,ms\n8,8,8,1,5\n", "line 2: has 5 cells, but the header has 4"),
        ("m\tk\tn\tus\n8\t8\t8\t1,250\n", "'1,250' could be 1.250 or 1250"),
        ("m,k,n,ms\n8.000,8,8,1\n", "'8.000' could be 8.000 or 8000"),
        ("model,micro_bach,tp,step_time_s\ngpt2,2,1,1\n", "unknown column 'micro_bach'; nearest: micro_batch"),
        ("model,tp,plan.tp,step_time_s\ngpt2,2,1,1\n", "two columns give plan.tp"),
        ("Dear all,\nno figures today.\n", "holds no measurements"),
        ("\n", "is empty"),
        (json.dumps(job()), "job: missing"),
        (json.dumps(RUN) + "\n{\n", "line 2: not valid JSON"),
    ],
)
def test_bad_files_are_named_with_their_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, H100)


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -1.5, "fast", True, [1], 10**400])
def test_a_measurement_is_a_number_above_zero(value):
    with pytest.raises(InputError, match=r"run 1: measured\.step_time_s: .* is not a number above zero"):
        read_cases([RUN | {"measured": {"step_time_s": value}}], {}, Notes())


SAME_RUNS = {
    "runs.jsonl": '{"job": {"model": "gpt2", "plan": {"tp": 2, "recompute": "none"}}, '
    '"measured": {"step_time_s": 1.5}}\n'
    '{"job": {"model": "gpt2", "plan": {"tp": 4, "recompute": "none"}}, "measured": {"oom": true}, "peers": {}}',
    "runs.yaml": "job: {model: gpt2, plan: {recompute: none}}\nruns:\n"
    "- {job: {plan: {tp: 2}}, measured: {step_time_s: 1.5}}\n- {job: {plan: {tp: 4}}, measured: {fits: false}}",
    "runs.toml": 'job = {model = "gpt2", plan = {recompute = "none"}}\n'
    "[[runs]]\njob.plan.tp = 2\nmeasured.step_time_s = 1.5\n[[runs]]\njob.plan.tp = 4\nmeasured.oom = true",
    "runs.csv": "Model;plan.tp;recompute;Step time (s);oom\ngpt2;2;none;1,5;\ngpt2;4;none;;yes\n",
}


@pytest.mark.parametrize("name", SAME_RUNS)
def test_runs_in_every_format(read, name):
    cases = read(SAME_RUNS[name], {"software": "fsdp"}, name=name)
    assert [(each.id, each.suite, each.measured) for each in cases] == [
        ("runs/1", "runs", {"step_time_s": 1.5}),
        ("runs/2", "runs", {"oom": True}),
    ]
    settings = [(each.job["model"], each.job["software"], each.job["plan"]["recompute"]) for each in cases]
    assert settings == [("gpt2", "fsdp", "none")] * 2
    assert [int(each.job["plan"]["tp"]) for each in cases] == [2, 4]


def test_paths_are_relative_to_the_file_and_measurements_may_nest(read, tmp_path):
    (tmp_path / "chip.toml").write_text('base = "h100"')
    (case,) = read(json.dumps({"job": job(gpu="chip.toml"), "measured": {"step_breakdown_s": {"matmul": 2}}}))
    assert case.job["system"]["gpu"] == str(tmp_path / "chip.toml")
    assert case.measured == {"step_breakdown_s.matmul": 2}

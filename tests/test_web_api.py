"""The JSON API and its guards, against a server that these tests start."""

import asyncio
import base64
import json
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from web_server import running

import flopcast
from flopcast.job.edit import with_fields
from flopcast.job.validate import checked_job

TRAIN = {"model": "llama-3.2-1b", "system": {"gpu": "h100", "gpus": 2}, "train": {"seq_len": "2k", "global_batch": 8}}
SERVE = {
    "model": "llama-3.2-1b",
    "system": {"gpu": "h100"},
    "serve": {"input_len": 128, "output_len": 16, "concurrency": 2},
    "plan": {"tp": 1},
}
# Each of some hundreds of simulations follows 131,072 requests: many minutes in all.
SLOW = {
    "model": "llama-3.1-70b",
    "system": {"gpu": "h100"},
    "serve": {"input_len": 2048, "output_len": 2048, "length_spread": 0.9, "rate": 1, "requests": 2**17},
}
FILES = {
    "config.json": '{"model_type": "gpt2", "n_layer": 2, "n_embd": 768, "n_positions": 2048}',
    "gpu.yaml": "base: h100\nmemory_gb: 96\n",
    "stack.yaml": "base: megatron\n",
    "fit.json": '{"flopcast_calibration": 1, "constants": {}}',
    "trace.csv": "arrival_s,input_len,output_len\n0,10,10\n1,10,10\n",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("served")
    for name, text in FILES.items():
        (made / name).write_text(text)
    return made


@pytest.fixture(scope="module")
def hub():
    """Stands in for the model hub, to see whether anything knocks."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def server(folder, hub):
    endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
    flags = ("--allow-host", "Team.Example", "--time-limit", "240")
    with running(*flags, folder=folder, HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0") as started:
        yield started


def timeless(result):
    return {key: each for key, each in result.items() if key != "seconds"}


def test_it_listens_on_loopback(server):
    assert server.url.startswith("http://127.0.0.1:")


def test_routes_give_what_the_functions_give(server):
    assert server.ask("/api/list") == (200, json.loads(json.dumps(flopcast.list_builtins())))
    for job in (TRAIN, SERVE):
        assert server.ask("/api/run", {"job": job}) == (200, flopcast.predict(job).to_dict())
    _, found = server.ask("/api/search", {"job": TRAIN, "top": 2})
    assert timeless(found) == timeless(flopcast.search(TRAIN, 2).to_dict())
    _, compared = server.ask("/api/compare", {"job": TRAIN, "gpus": ["a100=1", "h100=2"]})
    assert timeless(compared) == timeless(flopcast.compare_gpus(TRAIN, ["a100=1", "h100=2"]).to_dict())


def test_an_export_imports_again(server):
    _, exported = server.ask("/api/export", {"job": SERVE | {"plan": {"tp": 2}}, "to": "vllm"})
    assert "--tensor-parallel-size 2" in exported["text"]
    _, partial = server.ask("/api/import", {"text": exported["text"]})
    assert "system.gpu" in partial["missing"]
    _, imported = server.ask("/api/import", {"text": exported["text"], "fields": {"system.gpu": "h100"}})
    assert imported["job"]["plan"]["tp"] == 2
    assert "system.gpu" not in imported["missing"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/api/run", {"job": with_fields(TRAIN, {"train.seq_len": "long"})}, "train.seq_len"),
        ("/api/run", {}, "job"),
        ("/api/import", {"text": 3}, "text"),
        ("/api/search", {"job": TRAIN, "top": 21}, "top"),
        ("/api/search", {"job": with_fields(TRAIN, {"system.gpus": 2**17 + 8})}, "system.gpus"),
        ("/api/search", {"job": with_fields(TRAIN, {"system.gpus": None, "plan": {"dp": 2**17, "tp": 2}})}, "plan"),
        ("/api/run", {"job": with_fields(SERVE, {"serve.requests": 2**17 + 1})}, "serve.requests"),
        ("/api/search", {"job": with_fields(SERVE, {"serve.other_weights": ["fp8"] * 8})}, "serve"),
        ("/api/compare", {"job": TRAIN, "gpus": ["h100"] * 9}, "gpus"),
    ],
)
def test_bad_or_oversized_input_names_its_field(server, path, body, field):
    status, answer = server.ask(path, body)
    assert (status, answer["field"]) == (400, field)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff\xfe\0", b"[" * 100_000, b'{"job": {"model": "\\ud800"}}', b'{"job": 1, "job": 2}']
)
def test_a_malformed_body_gets_a_message(server, body):
    status, _, content = server.raw("/api/run", body)
    assert status == 400
    assert json.loads(content)["error"]


@pytest.mark.parametrize(
    ("job", "field", "name"),
    [
        (TRAIN, "model", "config.json"),
        (TRAIN, "model", ""),
        (TRAIN, "model.base", "config.json"),
        (TRAIN, "system.gpu", "gpu.yaml"),
        (TRAIN, "system.gpu.base", "gpu.yaml"),
        (TRAIN, "software", "stack.yaml"),
        (TRAIN, "software.base", "stack.yaml"),
        (TRAIN, "calibration", "fit.json"),
        (SERVE | {"serve": {}}, "serve.trace", "trace.csv"),
    ],
)
def test_no_field_names_a_file(server, folder, job, field, name):
    present, absent = str(folder / name), str(folder.with_name("absent0") / name)
    assert flopcast.predict(with_fields(job, {field: present})).fits  # the command line would read it
    answers = [server.ask("/api/run", {"job": with_fields(job, {field: each})}) for each in (present, absent)]
    assert [status for status, _ in answers] == [400, 400]
    assert answers[0][1]["error"].replace(folder.name, "absent0") == answers[1][1]["error"]  # nor is it seen to exist
    assert server.ask("/api/run", {"job": with_fields(job, {field: name or "."})})[0] == 400


def test_no_other_route_names_a_file(server, folder):
    _, compared = server.ask("/api/compare", {"job": TRAIN, "gpus": ["h100", "gpu.yaml"]})
    assert "no file" in compared["error"]
    assert (
        "no file" in server.ask("/api/export", {"job": TRAIN | {"model": "config.json"}, "to": "megatron"})[1]["error"]
    )
    assert "gpt2" not in json.dumps(server.ask("/api/import", {"text": f"vllm serve {folder} -tp 2"})[1].get("job"))
    assert "cannot be opened" in server.ask("/api/run", {"job": TRAIN | {"calibration": "-"}})[1]["error"]
    for path in ("/static/../app.py", "/static/%2e%2e/app.py", f"/static/{folder}/config.json", "/config.json"):
        assert server.raw(path)[0] == 404


def test_nothing_is_downloaded_or_run(server, hub, folder):
    status, answer = server.ask("/api/run", {"job": TRAIN | {"model": "nobody/nothing"}})
    assert status == 400
    assert "cannot be opened" in answer["error"]
    server.ask("/api/import", {"text": "TP=$(touch made)\nvllm serve nobody/nothing -tp `touch made`"})
    assert not (folder / "made").exists()
    assert select.select([hub], [], [], 0)[0] == []


def test_a_worker_opens_no_connection_even_if_some_code_tries(hub):
    attempt = f"import socket, flopcast.web.worker as w; w._confine(); socket.socket().connect({hub.getsockname()})"
    done = subprocess.run([sys.executable, "-c", attempt], capture_output=True, text=True, timeout=120)
    assert "downloads nothing" in done.stderr
    assert select.select([hub], [], [], 0)[0] == []


def opened(server, name, content):
    return server.ask("/page/open", {"name": name, "files": {name: base64.b64encode(content).decode()}})[1]


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("trace.csv", FILES["trace.csv"], "trace"),
        ("trace.jsonl", '{"timestamp": 0, "input_length": 9, "output_length": 2}\n' * 2, "trace"),
        ("lengths.jsonl", '{"prompt_tokens": 9, "completion_tokens": 2}\n' * 2, "train.lengths"),
        ("histogram.csv", "tokens;count\n96;6100\n160;11800\n", "train.lengths"),
        ("lengths.json", "[120, 80, 300]", "train.lengths"),
        ("trainer_state.json", '{"log_history": []}', "log"),
        ("damaged.csv", FILES["trace.csv"] + "2,many,10\n", None),
        ("jobs.jsonl", f"{json.dumps(TRAIN)}\n" * 2, None),
        ("notes.txt", "Buy more GPUs.", None),
    ],
)
def test_a_dropped_file_is_told_by_its_content(server, name, text, kind):
    answer = opened(server, name, text.encode())
    assert (answer.get("attach"), "error" in answer) == (kind, kind is None)


def test_a_file_finds_another_by_the_last_part_of_its_path_but_never_itself(server):
    def together(files):
        contents = {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}
        return server.ask("/page/open", {"name": next(iter(files)), "files": contents})[1]

    side = '{"quantization": {"quant_algo": "FP8"}}'
    answer = together({"config.json": FILES["config.json"], "hf_quant_config.json": side, "other.json": "{}"})
    assert (answer["named"], json.loads(answer["config"])["_published_in"]) == (["hf_quant_config.json"], "fp8")
    child = "defaults: ../base/{}\ngrpo: {{num_prompts_per_step: 8}}\npolicy: {{train_global_batch_size: 8}}\n".format
    parent = "policy: {model_name: meta-llama/Llama-3.2-1B}"
    assert together({"grpo.yaml": child("all.yaml"), "all.yaml": parent})["named"] == ["all.yaml"]
    assert "out of reach" in together({"grpo.yaml": child("grpo.yaml")})["error"]


def test_the_page_is_told_what_to_do_when_another_tool_cannot_run_its_plan(server):
    job = TRAIN | {"software": "megatron", "plan": {"tp": 2, "sequence_parallel": True}}
    *_, words = server.ask("/page/export", {"job": job, "to": "deepspeed"})[1]["words"]
    assert words.endswith("choose it in the form.") and "--" not in words


def test_a_stored_search_opens_as_its_winner(server):
    found = flopcast.search(TRAIN)
    fields = opened(server, "search.json", json.dumps(found.to_dict()).encode())["fields"]
    assert fields["plan.micro_batch"] == str(found.plans[0].job.plan.micro_batch)


def test_the_page_reads_only_the_files_that_it_sends(server):
    """The server's folder has files of these names."""
    form = {"view": "serve", "model": "llama-3.2-1b", "gpu": "h100", "tp": "1"}
    for path, body in (
        ("/page/open", {"name": "trace.csv"}),
        ("/page/view", {"values": form | {"set": "serve.trace=trace.csv"}}),
        ("/page/view", {"values": form | {"set": "model=config.json", "input-len": "8", "output-len": "8"}}),
        ("/page/diagnose", {"job": TRAIN, "log": "trace.csv"}),
    ):
        assert "opens no files" in (error := server.ask(path, body)[1]["error"]) or "cannot be opened" in error
    files = {"trace.csv": base64.b64encode(FILES["trace.csv"].encode() + b"2,10,10\n").decode()}
    _, view = server.ask("/page/view", {"values": form | {"trace": "trace.csv"}, "files": files})
    assert "trace: 3 requests" in str(view["page"]["assumed"])
    assert "cannot be opened" in server.ask("/page/open", {"name": "trace.csv"})[1]["error"]  # nor is one kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_dropped_config_opens_as_people_save_it(server, encoding):
    text = FILES["config.json"].replace("{", '{\r\n"_name_or_path": "modèle", "limit": [0.0, Infinity],\r\n')
    config = json.loads(opened(server, "config.json", text.encode(encoding))["config"])
    assert (config["_name_or_path"], config["n_layer"], "limit" in config) == ("modèle", 2, False)


def test_host_and_origin(server):
    port = server.host.split(":")[1]
    for host in (server.host, f"localhost:{port}", f"[::1]:{port}", f"team.example:{port}", "TEAM.example"):
        assert server.raw("/", Host=host, Origin=f"http://{host}")[0] == 200
    for host in ("other.example", f"localhost.other.example:{port}", f"127.0.0.1.other.example:{port}", "a@localhost"):
        assert server.raw("/", Host=host)[0] == 403
    for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"http://{server.host}.other.example"):
        status, answer = server.ask("/api/run", {"job": TRAIN}, Origin=origin)
        assert (status, answer["error"][:7]) == (403, "Origin:")
    assert server.ask("/api/run", {"job": TRAIN}, Content_Type="text/plain")[0] == 415
    headers = server.raw("/")[1]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert "access-control-allow-origin" not in headers


def test_a_large_body_is_refused_declared_or_not(server):
    assert server.raw("/api/run", b"", Content_Length=str(2**20 + 1))[0] == 413  # before any of it is sent
    assert server.raw("/page/open", b"", Content_Length=str(8 * 2**20 + 1))[0] == 413
    assert server.raw("/api/run", iter([b" " * 2**20, b" "]))[0] == 413
    assert server.raw("/api/run", json.dumps({"job": TRAIN}).ljust(2**20))[0] == 200


def test_twenty_clients_each_get_their_own_answer(server):
    jobs = [with_fields(TRAIN, {"train.global_batch": 2 * count}) for count in range(1, 21)]
    with ThreadPoolExecutor(len(jobs)) as threads:
        answers = list(threads.map(lambda job: server.ask("/api/run", {"job": job})[1], jobs))
    assert [each["job"]["train"]["global_batch"] for each in answers] == list(range(2, 42, 2))


def busy_workers(server):
    """Those that use the processor over a quarter of a second."""
    psutil = pytest.importorskip("psutil")

    def used_s():
        family = psutil.Process(server.process.pid).children(recursive=True)
        return {each.pid: each.cpu_times().user for each in family}

    try:
        before, _, after = used_s(), time.sleep(0.25), used_s()
    except psutil.NoSuchProcess:
        return busy_workers(server)
    return [pid for pid in after if after[pid] > before.get(pid, 0)]


def eventually(condition):
    return any(condition() for _ in range(60))


def test_a_slow_search_blocks_nobody_and_ends_when_its_client_leaves(server):
    slow = server.connection()
    slow.request("POST", "/api/search", json.dumps({"job": SLOW}), {"Content-Type": "application/json"})
    assert eventually(lambda: busy_workers(server))
    assert server.ask("/api/run", {"job": TRAIN})[0] == 200
    assert select.select([slow.sock], [], [], 0)[0] == []
    slow.close()
    assert eventually(lambda: not busy_workers(server))


def test_a_search_is_killed_at_the_time_limit():
    with running("--time-limit", "2", "--workers", "1") as server:
        status, answer = server.ask("/api/search", {"job": SLOW})
        assert (status, "limit of 2 s" in answer["error"]) == (504, True)
        assert busy_workers(server) == []
        assert server.ask("/api/run", {"job": TRAIN})[0] == 200  # from the only worker's successor


class HeldWorker:
    """Stands in for a process. It answers with its own identity, once `go` is set."""

    def __init__(self, go):
        self.go, self.client = go, None

    async def ask(self, *_):
        assert await asyncio.to_thread(self.go.wait, 60)
        return 200, id(self)

    def is_alive(self):
        return True

    def kill(self):
        pass


@pytest.fixture
def held(monkeypatch):
    """A pool of two, a way to ask it, and the event that lets its workers answer."""
    pool, go = pytest.importorskip("flopcast.web.pool"), threading.Event()
    monkeypatch.setattr(pool.Pool, "_new_worker", lambda _: HeldWorker(go))
    two = pool.Pool(2, 60, {})
    yield lambda client: asyncio.ensure_future(two.ask("/api/search", b"", client, asyncio.Future)), go
    go.set()


def test_a_full_queue_refuses_at_once_and_then_recovers(held):
    ask, go = held

    async def rush():
        taken = [ask(None) for _ in range(2 + 64)]
        refusal = (await asyncio.gather(ask(None), return_exceptions=True))[0]
        assert (refusal.status_code, refusal.headers, any(t.done() for t in taken)) == (
            503,
            {"Retry-After": "5"},
            False,
        )
        go.set()
        assert {status for status, _ in [*await asyncio.gather(*taken), await ask(None)]} == {200}

    asyncio.run(rush())


def test_a_client_gets_the_worker_that_has_its_last_search(held):
    ask, go = held

    async def turns():
        go.set()
        own = dict(zip("ab", await asyncio.gather(ask("a"), ask("b")), strict=True))
        assert own["a"] != own["b"]
        for client in "aabab":
            await ask(None)  # a question about charts, which any worker may take
            assert await ask(client) == own[client]

    asyncio.run(turns())


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped on Linux alone")
def test_a_request_past_the_memory_cap_is_refused_and_the_worker_goes_on():
    attempt = """
import flopcast.web.worker as w
w._confine()
for size in (2 * 2**30, 2**30):  # never touched, so they cost nothing
    print(*w._reply(lambda *_: len(bytes(size)), "", b"", {}))
"""
    refused, answered = subprocess.check_output([sys.executable, "-c", attempt], text=True, timeout=120).splitlines()
    assert refused.startswith("400 ") and "limit of 2 GiB" in refused
    assert answered == f"200 b'{2**30}'"


@pytest.mark.parametrize("plan", [{"pp": 2}, {"pp": 2, "stage_layers": [9, 7]}])
def test_a_new_price_or_budget_needs_no_new_search(monkeypatch, plan):
    from flopcast.web import repricing

    job = TRAIN | {"plan": plan}
    priced = with_fields(job, {"system.usd_per_gpu_hour": 3, "train.tokens": "1T"})
    longer = with_fields(priced, {"train.seq_len": "4k"})
    repricing.searched(checked_job(job))
    with monkeypatch.context() as patch:
        patch.setattr(repricing, "search", None)
        assert repricing.searched(checked_job(priced)).plans == flopcast.search(priced).plans
    assert repricing.searched(checked_job(longer)).plans == flopcast.search(longer).plans


def test_a_port_in_use_is_bad_input(server):
    command = [sys.executable, "-m", "flopcast", "web", "--port", server.host.split(":")[1]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: cannot listen")
    assert "--port" in done.stderr

"""Messages in plain words, as the page and the reports show them."""

import re

import pytest

import flopcast
from flopcast.cli.options import JOB_FLAGS
from flopcast.cli.rl import RL_FLAGS
from flopcast.cli.search import SERVE_FLAGS
from flopcast.report.plain_words import Mention, pieces_of, plain

RAW = re.compile(r"(?<!\S)--[a-z]|\b(system|train|serve|rl|plan|env)\.[a-z]|\b[a-z]+_[a-z]+")
JOB = {"model": "llama-3.2-1b", "system": {"gpu": "h100", "gpus": 2}}
SAID = {
    "Give train.tokens (--tokens 15T), or train.seq_len=32k.": "Give tokens in all, or sequence length 32k.",
    "system.usd_per_gpu_hour has no effect.": "Price has no effect.",
    "train.seq_len: missing; add it to the job, or pass --seq-len 8k.": "Sequence length: missing; add it to the job.",
    "gpus[1].usd_per_gpu_hour: 'x' is not a number.": "Price: 'x' is not a number.",
    "use b200 GPUs (system.gpu=b200)": "use b200 GPUs",
    "Try --set plan.virtual_stages=2 --set plan.schedule=null.": "Try virtual stages 2, schedule left open.",
    "A larger --kv-offload keeps them; --headroom 0 accepts it.": (
        "A larger KV offload keeps them; memory to keep free (GiB) 0 accepts it."
    ),
    "54 GiB: --dp 16 --stage-layers 20,21 --no-tp-overlap": "54 GiB: dp 16, stage layers 20,21, no tp overlap",
    "The first 200 rows; --format csv has them all.": "The first 200 rows.",
    "It cannot run it. Add --best for a plan that works. Sorry.": "It cannot run it. Sorry.",
    "system.restart_s: 600": "Restart (s): 600",
    "train.dropout: false": "Dropout: no",
    "train.fused_kernels: ['cross_entropy']": "Fused kernels: cross entropy",
    "fitted to runs by IBM alone: fsdp@2.1.kernels.launch_s": "fitted to runs by IBM alone: fsdp kernels launch (s)",
}
THE_USERS_OWN = (
    "--seq-length: train.sh names model.py; remove it, or add --use-flash-attn.",
    "model.json: 'train.seq_len --gpus' is not a number.",
    "Not modelled: model.fp8_margin, training.seq_len, --tp-comm-overlap.",
    "gradient_checkpointing: false (the Trainer's default)",
    "--max-model-len: 163840 (vLLM's default)",
    "lengths: from my_data.v2.csv",
)


@pytest.mark.parametrize("message", SAID)
def test_keys_and_flags_become_names(message):
    assert plain(message) == SAID[message]


@pytest.mark.parametrize("message", THE_USERS_OWN)
def test_a_users_text_and_another_tools_keys_stay(message):
    assert plain(message) == message


def test_every_flag_of_a_field_leads_to_that_field():
    for flags in (JOB_FLAGS, SERVE_FLAGS, RL_FLAGS):
        for flag, (field, _, _) in flags.items():
            [mention] = [piece for piece in pieces_of(f"Try --{flag}.") if isinstance(piece, Mention)]
            assert f".{field}".endswith(f".{mention.field}")


@pytest.mark.parametrize(
    "load",
    [
        {"train": {"seq_len": 512, "global_batch": 2, "lora_rank": 8, "epochs": 2}},
        {"serve": {"input_len": 64, "output_len": 8, "concurrency": 1, "max_tpot_s": 1e-5}, "plan": {"tp": 2}},
    ],
)
def test_a_forecasts_notes_keep_no_key_or_flag(load):
    result = flopcast.predict(JOB | load)
    assert any(map(RAW.search, result.assumed))
    assert [line for line in map(plain, [*result.assumed, *result.warnings]) if RAW.search(line)] == []

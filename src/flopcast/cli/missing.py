"""One message for all that a command still needs, where the checks of a job would name one field at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flopcast.base.errors import InputError
from flopcast.job.edit import field_of, has_section

# For each kind of job: an example of each flag that it needs, and the fields of which any one will do.
_GPU = {"--gpu h100": "system.gpu system.instance"}
_COUNT = "system.gpus system.instance system.megawatts plan.dp"
_NEEDS = {
    "rl": _GPU
    | {
        "--gpus 32": _COUNT,
        "--rollouts 2048": "rl.rollouts",
        "--prompt-len 512": "rl.prompt_len",
        "--response-len 4k": "rl.response_len rl.longest_response train.seq_len",
    },
    "serve": _GPU | {"--input-len 2k --output-len 256 (or a --trace)": "serve.input_len serve.trace"},
    "train": _GPU
    | {
        "--gpus 64": f"{_COUNT} train.lora_rank",
        "--seq-len 8k": "train.seq_len",
        "--batch-tokens 4M": "train.batch_tokens train.global_batch",
    },
}


@contextmanager
def naming_all_missing(job: Mapping[str, Any]) -> Iterator[None]:
    """It rewords a refusal, and refuses nothing itself."""
    try:
        yield
    except InputError as error:
        kind = next((kind for kind in _NEEDS if has_section(job, kind)), "train")
        needs = {flag: fields.split() for flag, fields in _NEEDS[kind].items()}
        absent = {flag: any_of[0] for flag, any_of in needs.items() if all(field_of(job, f) is None for f in any_of)}
        first = str(error).partition(": missing;")[0]
        if len(absent) < 2 or not any(field.startswith(first) for field in absent.values()):
            raise
        raise InputError(f"{', '.join(absent.values())}: missing; give them, as in {' '.join(absent)}.") from None

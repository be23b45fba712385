"""What several readers share."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read.vocabulary import put_vocabulary
from flopcast.job.schema import MAX_LAYERS
from flopcast.models.nearest import config_of
from flopcast.models.spec import Tower

Rate = Annotated[float, Meta(ge=0, le=1e9)]
Signed = Annotated[int, Meta(ge=-1, le=2**40)]
_REPEAT = re.compile(r"\(([^()]*)\)\*(\d{1,4})|\[([^\[\]]*)\]\*(\d{1,4})|([A-Za-z])\*(\d{1,4})")
_MOST_PATTERN_CHARS = 16 * MAX_LAYERS


def put_network(options: Options, draft: Draft, read: Callable[[Options], Tower]) -> None:
    """The file's own network, unless the user names a model."""
    try:
        network = read(options)
        if reshaping := options.reshaping():
            raise InputError(f"{reshaping[0]}: changes the network in a way that is not read; give it with --model.")
        draft.job["model"] = config_of(network, Notes() if draft.is_given("model") else draft.notes)
    except InputError:
        if not draft.is_given("model"):
            raise
        draft.unsaid.append("model")
        return
    if not draft.is_given("model"):
        if not network.embedding.vocab:
            put_vocabulary(options, draft, network)
        return
    draft.job["model"], layers = None, len(network.layers)
    if (given := draft.model()) and (len(given.layers), given.sizes["embed"]) != (layers, network.width):
        draft.notes.warn(f"--model replaces the file's network, which has {layers} layers of {network.width}.")


def required(options: Options, names: str, annotation: Any) -> Any:
    if (value := options.get(names, annotation)) is None:
        raise InputError(f"{names.split()[0]}: missing; add it to the file, or give the network with --model.")
    return value


def put_pipeline(draft: Draft, pp: int, chunks: Sequence[int] | None, virtual: int, schedule: str = "1f1b") -> None:
    """`chunks` are the layers of every stage in turn, which go to the GPUs in rounds."""
    if pp > 1:
        draft.put("plan", schedule="interleaved" if virtual > 1 else schedule, virtual_stages=virtual)
        stages = [sum(chunks[rank::pp]) for rank in range(pp)] if chunks else []
        draft.put("plan", stage_layers=stages if len(set(stages)) > 1 else None)


def put_recompute(draft: Draft, mode: str, layers: int | None = None) -> None:
    """`layers` of each GPU, where not all."""
    plan, model = draft.job["plan"], draft.model()
    every = max(plan.get("stage_layers") or [-(-len(model.layers) // plan["pp"])]) if model else MAX_LAYERS
    mode = "none" if layers == 0 else mode
    draft.put("plan", recompute=mode, recompute_layers=layers if layers and layers < every else None)


def expanded(pattern: str, name: str) -> str:
    """A pattern such as `Et*3|(tt|)*29` or `[0]*3+[1]*58`, with its repeats written out."""
    text = re.sub(r"\s", "", pattern)
    for _ in range(MAX_LAYERS):
        if not (repeat := _REPEAT.search(text)) or len(text) > _MOST_PATTERN_CHARS:
            break
        part, count = (each for each in repeat.groups() if each is not None)
        text = text[: repeat.start()] + (part + ",") * int(count) + text[repeat.end() :]
    if "*" in text or len(text) > _MOST_PATTERN_CHARS:
        raise InputError(f"{name}: {quoted(pattern)} is not a pattern that can be read; write it out in full.")
    return text


def layers_of(draft: Draft) -> int | None:
    return len(model.layers) if (model := draft.model()) else None

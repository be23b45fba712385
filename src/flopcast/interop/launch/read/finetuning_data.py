"""What a fine-tuning file says of its data: epochs or steps, packing, padding and images."""

from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys
from flopcast.interop.launch.read.common import Rate, Signed
from flopcast.io.limits import MAX_TOKENS
from flopcast.job.schema import Count, Length
from flopcast.workloads.training.dataset import lengths_in

CUDNN_MULTIPLE = 128  # TRL pads to this where SDPA runs on cuDNN, which builds a graph for each shape


def read_images(keys: Keys, draft: Draft) -> None:
    """A file limits the pixels of an image, but only the dataset says how many there are and how large."""
    if draft.is_given("train.images") or draft.is_given("train.image_size"):
        if keys.names("frozen_towers") != "-":
            draft.put("train", frozen_towers=keys.switch("frozen_towers"))
    elif (model := draft.model()) and any(encoder.name == "vision" for encoder in model.spec.encoders):
        if keys.names("processor") != "-" and not keys.has("processor"):
            draft.notes.assume("train.images", "none", "the file names no processor for them")
        else:
            way_out = "if examples have images, give train.images and image_size"
            draft.notes.warn(f"The forecast is for text alone; {way_out}.")


def read_data(keys: Keys, draft: Draft, objective: str) -> None:
    """The dataset is out of sight, so its count and its lengths are left for the user to give."""
    options = keys.options
    if not draft.has_lengths:
        draft.notes.assume("the dataset", "not given, so every sequence is full", "--examples N --lengths MEAN")
    steps = keys.get("steps", Signed) or 0
    if steps > 0 and not draft.is_given("train.epochs"):
        keys.has("epochs")
        draft.put("train", steps=steps)
    elif not draft.is_given("train.steps"):
        draft.put("train", epochs=keys.get("epochs", Rate) or None)
    _read_most_examples(keys, draft)
    is_packed, is_unmasked = keys.switch("packing"), keys.switch("unmasked")
    is_wrapped = options.word("stage") == "pt" or options.has("pretraining_dataset")
    is_wrapped |= options.peek("block_size") is not None and "clm" in draft.program  # as run_clm.py
    if is_packed and (keys.word("packing_strategy") == "wrapped"):
        is_packed, is_wrapped = False, True
    draft.put("train", packing=True if is_packed else "wrapped" if is_wrapped else "unmasked" if is_unmasked else None)
    _read_padding(keys, draft, is_filled=options.tool == "axolotl" and (is_packed or objective == "reward"))
    is_grouped = keys.switch("grouped") or options.word("train_sampling_strategy") == "group_by_length"
    draft.put("train", group_by_length=is_grouped or None)
    if objective in ("dpo", "kto"):
        draft.put("train", precomputed_reference=keys.switch("precomputed_reference") or None)


def _read_most_examples(keys: Keys, draft: Draft) -> None:
    """LLaMA-Factory's limit is for each dataset, whose sizes are out of sight."""
    if (most := keys.get("most_examples", Signed) or 0) <= 0:
        return
    examples = draft.given("train.examples", Count) or _listed_examples(draft)
    datasets = len(keys.options.items("dataset")) if keys.options.tool == "llamafactory" else 1
    if 0 < most * datasets < examples:
        draft.limits["train.examples"] = most * datasets
        draft.put("train", examples=most * datasets)
        draft.notes.warn(
            f"The file takes at most {most * datasets:,} of the {examples:,} examples, as the forecast does."
        )
    elif examples > most:
        draft.notes.warn(f"The file takes at most {most:,} examples of each dataset; check train.examples.")


def _listed_examples(draft: Draft) -> int:
    """In the user's file of lengths, if there is one."""
    given = draft.fields.get("train.lengths")
    return sum(lengths_in(given, MAX_TOKENS, Notes()).counts or ()) if isinstance(given, str) else 0


def _read_padding(keys: Keys, draft: Draft, *, is_filled: bool) -> None:
    """`is_filled` is whether the tool pads to the whole length by default."""
    is_stated = keys.has("pad_to_seq_len")
    is_filled = keys.switch("pad_to_seq_len") if is_stated else is_filled
    padding = "none" if keys.switch("padding_free") else "seq_len" if is_filled else None
    draft.put("train", padding=padding)
    keys.has("multiple")
    is_full = draft.job["train"].get("packing") in ("wrapped", "unmasked")
    if padding or is_stated or is_full or not draft.has_lengths:
        return
    if keys.word("multiple") != "auto":
        draft.put("train", pad_to_multiple_of=keys.get("multiple", Length))
    elif draft.job["train"].get("attention", "sdpa") == "sdpa" and (gpu := draft.fields.get("system.gpu")):
        is_cudnn = load_chip(gpu, Notes())[0].architecture.name in ("hopper", "blackwell")
        draft.put("train", pad_to_multiple_of=CUDNN_MULTIPLE if is_cudnn else None)

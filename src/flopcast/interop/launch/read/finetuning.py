"""The Hugging Face Trainer, TRL, Axolotl, LLaMA-Factory and ms-swift. finetuning.toml has their keys and defaults."""

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys, word_of
from flopcast.interop.launch.options import Options, key_of
from flopcast.interop.launch.read.accelerate import DEEPSPEED, fsdp_key, is_compiled
from flopcast.interop.launch.read.checkpoints import put_checkpoint
from flopcast.interop.launch.read.dtypes import read_dtypes
from flopcast.interop.launch.read.finetuning_data import read_data, read_images
from flopcast.interop.launch.read.lora import read_lora
from flopcast.interop.launch.read.sharding import read_sharding
from flopcast.interop.launch.trainers import objective_of
from flopcast.job.schema import Length

LORA_KERNELS = "lora_mlp_kernel lora_qkv_kernel lora_o_kernel"
_OF_THE_SCRIPT = "weight_dtype lora_dtype modules_to_save_dtype fused_kernels objective"
# Nearly every file sets these, or implies them, so it is no slip if they have no effect on a plan or without a dataset.
_OFTEN_IDLE = "epochs packing padding pad_to_multiple_of group_by_length weight_dtype reentrant_checkpointing"
_OFFLOADING = ("unsloth", "offload", "offload_disk")  # older values of Axolotl's gradient_checkpointing


def read_finetuning(options: Options, draft: Draft) -> None:
    keys = Keys(options, draft.notes)
    draft.job["software"] = "transformers"
    if (
        options.tool == "llamafactory"
        and options.has("export_dir infer_backend do_predict")
        and not options.switch("do_train")
    ):
        raise InputError("do_train: missing; this file is for inference or for merging, so give one that trains.")
    refuse_unmodelled(keys)
    objective = _read_objective(keys, draft)
    _read_length(keys, draft)
    read_trainer(keys, draft, objective)
    read_data(keys, draft, objective)
    read_images(keys, draft)
    draft.routine += [field for name in _OFTEN_IDLE.split() if not draft.is_given(field := f"train.{name}")]
    if options.tool == "transformers":
        draft.unsaid += [f"train.{name}" for name in _OF_THE_SCRIPT.split()]


def read_trainer(keys: Keys, draft: Draft, objective: str) -> None:
    """The model, and how it is trained on any data."""
    if keys.gone:
        draft.notes.assume("defaults", f"of an older release of {keys.facts['name']}", f"the newest has no {keys.gone}")
    stored = put_checkpoint(draft, keys.options.raw(keys.names("model"))[1], keys.get("revision", str))
    library = read_sharding(keys, draft)
    read_lora(keys, draft, stored, objective)
    read_dtypes(keys, draft, library)
    _read_optimizer(keys, draft, library)
    _read_checkpointing(keys, draft, library)
    _read_kernels(keys, draft, objective)


def refuse_unmodelled(keys: Keys) -> None:
    for what, names in keys.facts["refused"].items():
        for name in filter(keys.is_on, names.split()):
            raise InputError(f"{name}: {what} is not modelled; remove the key for a forecast without it.")


def _read_length(keys: Keys, draft: Draft) -> None:
    stated = [value for name, value in keys.options.values.items() if key_of(name) == "max_length"]
    if keys.options.tool == "trl" and stated and word_of(stated[0]).lower() in ("none", "null"):
        keys.has("seq_len")
        draft.need("train.seq_len", None, "no example is cut, so the longest counts")
    elif not keys.has("seq_len") and keys.has("source_len") and keys.has("target_len"):
        draft.put("train", seq_len=sum(keys.get(part, Length) or 0 for part in ("source_len", "target_len")) or None)
    else:
        draft.need("train.seq_len", keys.get("seq_len", Length))


def _read_objective(keys: Keys, draft: Draft) -> str:
    objective = objective_of(draft.launcher, keys.options.values, draft.path)
    keys.options.has(f"{keys.names('objective')} {keys.names('reward')} pref_loss ref_model")
    if objective == "preference":
        draft.need("train.objective", None, "beta means dpo or kto")
    elif objective != "causal":
        draft.put("train", objective=objective)
    return str(draft.fields.get("train.objective") or objective)


def _read_optimizer(keys: Keys, draft: Draft, library: str | None) -> None:
    options = keys.options
    has_4_bits = options.word(keys.names("optimizer")).endswith("4bit")
    chosen = keys.nearest("optimizer") or {}
    if chosen and has_4_bits:
        draft.notes.assume("Adam's moments", "in 8 bits", "4 bits would save a byte for each trained weight")
        if "lora_rank" not in draft.job["train"]:
            options.unread(*keys.names("optimizer").split())
    if library == "deepspeed" and options.nearest("optimizer.type", {"adam": True, "adamw": True}):
        chosen = {"optimizer": "adam", "optimizer_kernel": "fused"}  # DeepSpeed's own takes the Trainer's place
    draft.put("train", **chosen)
    limits = [options.get(names, str) for names in (keys.names("clip"), f"{DEEPSPEED}gradient_clipping")]
    draft.put("train", clip_gradients=False if {"0", "0.0"} & set(limits) else None)


def _read_checkpointing(keys: Keys, draft: Draft, library: str | None) -> None:
    options = keys.options
    offloads = word_of(options.raw(keys.names("checkpointing"))[1]) in _OFFLOADING
    is_on = offloads or ("no_checkpointing" in keys.defaults and not keys.switch("no_checkpointing"))
    is_on = is_on or keys.switch("checkpointing")
    in_fsdp = options.switch(fsdp_key("activation_checkpointing")) and library in ("fsdp", "fsdp2")
    draft.put("plan", recompute="full" if is_on or in_fsdp else "none")
    offloads |= word_of(options.raw(keys.names("offload_activations"))[1]).lower() not in ("none", "false")
    draft.put("plan", offload_activations=offloads or None)
    if keys.defaults["reentrant"] == "unless DDP" and not keys.has("reentrant"):
        is_reentrant = bool(library) or draft.gpus == 1
    else:
        is_reentrant = keys.switch("reentrant")
    is_overruled = (in_fsdp and not is_on) or (options.tool, library) == ("llamafactory", "fsdp2")
    if is_on or in_fsdp or draft.is_given("plan.recompute"):
        draft.put("train", reentrant_checkpointing=is_reentrant and not is_overruled)


def _read_kernels(keys: Keys, draft: Draft, objective: str) -> None:
    options, train = keys.options, draft.job["train"]
    switches = [kernel for kernel in ("flash", "eager", "sdpa") if keys.switch(kernel)]
    draft.put("train", attention=keys.nearest("attention") or next(iter(switches), None))
    is_auto = word_of(options.peek(keys.names("compiled"))) == "auto" and keys.has("compiled")
    draft.put("train", compiled=is_auto or keys.switch("compiled") or is_compiled(options) or None)
    draft.put("train", cuda_graphs=options.nearest("torch_compile_mode", {"reduce-overhead": True, "default": None}))

    fused = {kernel for name, kernels in keys.facts["kernels"].items() for kernel in kernels if options.switch(name)}
    if "cutcrossentropy" in " ".join(options.items("plugins")) and not options.has("cut_cross_entropy"):
        fused.update(keys.facts["kernels"].get("cut_cross_entropy", ()))
    if objective != "causal" or keys.defaults.get("chunked_loss"):  # these trainers have a loss of their own
        fused -= {"linear_cross_entropy", "chunked_cross_entropy"}
    if keys.defaults.get("chunked_loss") and objective != "reward":
        fused.add(draft.notes.default("loss", None, "chunked_cross_entropy", "as always in TRL"))
    is_ruled_out = (
        options.has(LORA_KERNELS) or options.switch("trust_remote_code") or train.get("frozen_dtype") == "int8"
    )
    if keys.defaults.get("lora_kernels") and "lora_rank" in train and objective == "causal" and not is_ruled_out:
        fused.add(draft.notes.default("fused kernels", None, "lora", "Axolotl turns its LoRA kernels on"))
    draft.put("train", fused_kernels=sorted(fused if "lora_rank" in train else fused - {"lora"}) or None)

"""The Hugging Face Trainer, TRL, Axolotl, LLaMA-Factory and ms-swift. finetuning.toml has their keys and defaults."""

import re
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys, word_of
from flopcast.interop.launch.options import Options, key_of
from flopcast.interop.launch.read.accelerate import DEEPSPEED, fsdp_key, is_compiled
from flopcast.interop.launch.read.checkpoints import put_checkpoint
from flopcast.interop.launch.read.common import Rate, Signed
from flopcast.interop.launch.read.dtypes import read_dtypes
from flopcast.interop.launch.read.sharding import read_sharding
from flopcast.interop.launch.trainers import objective_of
from flopcast.job.edit import is_mean_length
from flopcast.job.schema import Count, Length
from flopcast.models.model import Model
from flopcast.software.eager import has_trait
from flopcast.workloads.training.lengths_file import MOST_TOKENS, read_lengths
from flopcast.workloads.training.trainer import QUANTISED_EXPERTS

# The names that models give to each projection. The first is written, or the last for numbered experts.
MODULES = {
    "q": "q_proj qkv_proj query_key_value w_pack c_attn wqkv query wq q_a_proj q_b_proj",
    "k": "k_proj qkv_proj query_key_value w_pack c_attn wqkv key wk",
    "v": "v_proj qkv_proj query_key_value w_pack c_attn wqkv value wv",
    "o": "o_proj out_proj dense c_proj wo",
    "gate": "gate_proj gate_up_proj dense_h_to_4h w1",
    "up": "up_proj gate_up_proj dense_h_to_4h fc1 c_fc w3",
    "down": "down_proj dense_4h_to_h fc2 c_proj w2",
    "head": "lm_head",
}
ATTENTION, MLP = ["q", "k", "v", "o"], ["gate", "up", "down"]
STACKED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Likewise for the modules that are trained in full beside LoRA.
WHOLE_MODULES = {
    "embedding": "embed_tokens wte word_embeddings tok_embeddings embed_in all-embedding",
    "norms": """norm input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm
        q_norm k_norm ln_1 ln_2 ln_f layernorm final_layernorm all-norm""",
    "head": "lm_head embed_out output_layer output score classifier",
}
LORA_KERNELS = "lora_mlp_kernel lora_qkv_kernel lora_o_kernel"
CUDNN_MULTIPLE = 128  # TRL pads to this where SDPA runs on cuDNN, which builds a graph for each shape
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
    _read_data(keys, draft, objective)
    _read_images(keys, draft)
    draft.routine += [field for name in _OFTEN_IDLE.split() if not draft.is_given(field := f"train.{name}")]
    if options.tool == "transformers":
        draft.unsaid += [f"train.{name}" for name in _OF_THE_SCRIPT.split()]


def read_trainer(keys: Keys, draft: Draft, objective: str) -> None:
    """The model, and how it is trained on any data."""
    if keys.gone:
        draft.notes.assume("defaults", f"of an older release of {keys.facts['name']}", f"the newest has no {keys.gone}")
    stored = put_checkpoint(draft, keys.options.raw(keys.names("model"))[1], keys.get("revision", str))
    library = read_sharding(keys, draft)
    _read_lora(keys, draft, stored, objective)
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


def _read_lora(keys: Keys, draft: Draft, stored: str | None, objective: str) -> None:
    """Some tools have a switch for LoRA, some a choice of methods, and some scripts only the rank."""
    options = keys.options
    is_lora = keys.choice("method")
    if is_lora is None and (keys.has("lora") or "lora" in keys.defaults):
        is_lora = keys.switch("lora")
    if is_lora is None and options.tool == "transformers" and (keys.get("rank", Signed) or "lora" in _program(draft)):
        is_lora = draft.notes.default("LoRA", None, True, "by the script's rank or its name")
    is_4_bit = keys.switch("4_bit") or word_of(options.peek("adapter")) == "qlora"
    quantised = "nf4" if is_4_bit else "int8" if keys.switch("8_bit") else keys.nearest("bits")
    if not (is_lora or draft.is_given("train.lora_rank")):
        options.has(" ".join(map(keys.names, ("rank", "modules", "all_modules", "parameters", "also_trained"))))
        if quantised:
            draft.need("train.lora_rank", None, "quantised weights train only under LoRA")
        return
    draft.need("train.lora_rank", keys.get("rank", Signed) or None)
    if quantised and stored in ("half", None) and _leaves_experts_wide(keys, draft):
        way_out = "give --frozen-dtype for release 4, or in Axolotl set quantize_moe_experts"
        draft.notes.warn(
            f"Under transformers 5, bitsandbytes skips experts, so the weights count as 16 bits; {way_out}."
        )
        quantised = None
    if stored == "int4" and not quantised:  # a checkpoint that is published in 4 bits
        quantised = "nf4" if "bnb" in str(options.raw(keys.names("model"))[1]).lower() else "gptq-int4"
    draft.put("train", frozen_dtype="gptq-int4" if keys.switch("gptq") else quantised)
    draft.put("train", **_targets(keys, draft))
    if not options.switch("disable_dropout", objective != "causal"):
        draft.put("train", lora_dropout=keys.get("lora_dropout", Rate) or None)
    draft.put("train", modules_to_save=_modules_to_save(keys, draft) or None)


def _leaves_experts_wide(keys: Keys, draft: Draft) -> bool:
    """bitsandbytes replaces Linear modules, and since transformers 5 a layer's experts are one parameter."""
    if keys.switch("quantised_experts") or keys.gone:
        draft.routine.append(QUANTISED_EXPERTS)
        return False
    if draft.is_given("train.frozen_dtype"):
        return False
    return bool((model := draft.model()) and model.has_experts)


def _modules_to_save(keys: Keys, draft: Draft) -> list[str]:
    names = {name.rpartition(".")[2] for name in keys.options.items(keys.names("also_trained"))} - {"none", "null"}
    others = sorted(names - set(" ".join(WHOLE_MODULES.values()).split()))
    if others and not draft.is_given("train.modules_to_save"):
        key = keys.options.raw(keys.names("also_trained"))[0]
        problem = f"training {quoted(', '.join(others))} in full beside LoRA is not modelled"
        raise InputError(f"{key}: {problem}; name only the embedding, the norms and the head.")
    return [module for module, spellings in WHOLE_MODULES.items() if names & set(spellings.split())]


def _program(draft: Draft) -> str:
    return "".join(draft.launcher[-1:]).rpartition("/")[2].lower()


def _targets(keys: Keys, draft: Draft) -> dict[str, Any]:
    given = keys.options.items(keys.names("modules"))
    if keys.switch("all_modules"):
        given.append("all")
    if given and re.search(r"[|*+]", given[-1]):  # a regular expression, which its brackets have cut up
        given = _chosen_by(given[-1]) or given
    names = {name.rpartition(".")[2] for name in given or keys.word("modules").split(",")} - {""}
    modules = [module for module, spellings in MODULES.items() if names & set(spellings.split())]
    is_all = bool(names & {"all", "all-linear"})
    if names - {"all", "all-linear", *" ".join(MODULES.values()).split()}:
        keys.options.unread(*keys.names("modules").split())
    reaches_mlp, experts = True, []
    if not keys.gone and (loaded := draft.loaded_model()) and (model := loaded.build(training=True)).has_experts:
        experts = ["experts"] if _targets_stacked_experts(keys) else []
        if is_all:  # Axolotl's switch, LLaMA-Factory and ms-swift give PEFT the names of the Linear modules
            is_listed = "all" in names or keys.options.tool == "swift"
            reaches_mlp = not is_listed or has_linear_mlp(model)
        elif has_trait(loaded.model_type, "numbered_experts"):
            modules = [module for module in modules if module not in MLP or MODULES[module].split()[-1] in names]
            if not (modules or experts or draft.is_given("train.lora_modules")):
                raise InputError("LoRA's targets: this model has none of them; its experts are named w1, w2 and w3.")
    if is_all and ("head" in modules or experts):
        modules = ATTENTION + (MLP if reaches_mlp else []) + [module for module in modules if module == "head"]
    elif is_all:
        return {"lora_targets": "all" if reaches_mlp else "attention"}
    return {"lora_modules": modules + experts or None}


def has_linear_mlp(model: Model) -> bool:
    """Whether it has a dense MLP or shared experts, whose names then lead PEFT to the routed experts too."""
    return any(each.group.endswith(".down") and not each.is_routed for block in model.blocks for each in block.weights)


def _targets_stacked_experts(keys: Keys) -> bool:
    """Only both parameters, in every layer, are modelled."""
    names = keys.options.items(keys.names("parameters"))
    is_whole = {name.rpartition(".")[2] for name in names} >= {"gate_up_proj", "down_proj"}
    if is_whole and not re.search(r"\d", "".join(names)):
        return True
    if names:
        keys.options.unread(*keys.names("parameters").split())
    return False


def _chosen_by(pattern: str) -> list[str]:
    """The names in the choice that ends a regular expression, such as `(q|v)_proj` or `(q_proj|v_proj)`."""
    choice = re.search(r"\((?:\?:)?([\w|]+)\)(\w*)\$?$", pattern[-200:])
    return [name + choice[2] for name in choice[1].split("|")] if choice else []


def _read_optimizer(keys: Keys, draft: Draft, library: str | None) -> None:
    options = keys.options
    chosen = keys.nearest("optimizer") or {}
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


def _read_images(keys: Keys, draft: Draft) -> None:
    """A file limits the pixels of an image, but only the dataset says how many there are and how large."""
    if draft.is_given("train.images") or draft.is_given("train.image_size"):
        if keys.names("frozen_towers") != "-":
            draft.put("train", frozen_towers=keys.switch("frozen_towers"))
    elif (model := draft.model()) and any(encoder.name == "vision" for encoder in model.spec.encoders):
        draft.notes.warn("The forecast is for text alone; if examples have images, give train.images and image_size.")


def _read_data(keys: Keys, draft: Draft, objective: str) -> None:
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
    is_wrapped |= options.peek("block_size") is not None and "clm" in _program(draft)  # as run_clm.py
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
    path = draft.fields.get("train.lengths")
    if not isinstance(path, str) or is_mean_length(path):
        return 0
    return sum(read_lengths(path, MOST_TOKENS, Notes()).counts or ())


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

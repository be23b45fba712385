"""LoRA in the files of the Trainer's tools: its rank, its targets, and the format of the frozen weights."""

import re
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys, word_of
from flopcast.interop.launch.read.common import Rate, Signed
from flopcast.models.model import Model
from flopcast.software.eager import has_trait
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


def read_lora(keys: Keys, draft: Draft, stored: str | None, objective: str) -> None:
    """Some tools have a switch for LoRA, some a choice of methods, and some scripts only the rank."""
    options = keys.options
    is_lora = keys.choice("method")
    if is_lora is None and (keys.has("lora") or "lora" in keys.defaults):
        is_lora = keys.switch("lora")
    if is_lora is None and options.tool == "transformers" and (keys.get("rank", Signed) or "lora" in draft.program):
        is_lora = draft.notes.default("LoRA", None, True, "by the script's rank or its name")
    keys.has("quantised_experts")
    is_4_bit = keys.switch("4_bit") or word_of(options.peek("adapter")) == "qlora"
    quantised = "nf4" if is_4_bit else "int8" if keys.switch("8_bit") else keys.nearest("bits")
    if not (is_lora or draft.is_given("train.lora_rank")):
        options.has(" ".join(map(keys.names, ("rank", "modules", "all_modules", "parameters", "also_trained"))))
        if quantised:
            draft.need("train.lora_rank", None, "quantised weights train only under LoRA")
        return
    draft.need("train.lora_rank", keys.get("rank", Signed) or None)
    if quantised and stored in ("half", "bf16", None) and _leaves_experts_wide(keys, draft):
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


def _targets(keys: Keys, draft: Draft) -> dict[str, Any]:
    given = keys.options.items(keys.names("modules"))
    if keys.switch("all_modules"):
        given.append("all")
    if given and re.search(r"[|*+]", given[-1]):  # a regular expression, which its brackets have cut up
        given = _chosen_by(given[-1]) or given
    names = {name.rpartition(".")[2] for name in given or keys.word("modules").split(",")} - {""}
    modules = [module for module, spellings in MODULES.items() if names & set(spellings.split())]
    is_all = bool(names & {"all", "all-linear"})
    if others := sorted(names - {"all", "all-linear", *" ".join(MODULES.values()).split()}):
        key = keys.options.raw(keys.names("modules"))[0]
        draft.notes.warn(f"Not modelled, and may affect speed or memory: {quoted(', '.join(others))} in {key}.")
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

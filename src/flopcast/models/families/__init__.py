"""How each `model_type` spells a network. Defaults are those of its class in `transformers`."""

from collections.abc import Callable

from flopcast.models.decoder import Decoder
from flopcast.models.families import dense, encoders, experts, hybrids
from flopcast.models.keys import Keys

FAMILIES: dict[str, Callable[[Keys], Decoder]] = {
    "bert": encoders.bert,
    "bloom": dense.bloom,
    "deepseek_v2": experts.deepseek_v2,
    "deepseek_v3": experts.deepseek_v3,
    "deepseek_v32": experts.deepseek_v32,
    "falcon": dense.falcon,
    "gemma2": dense.gemma2,
    "gemma3_text": dense.gemma3,
    "glm4_moe": experts.glm4_moe,
    "gpt2": dense.gpt2,
    "gpt_neox": dense.gpt_neox,
    "gpt_oss": experts.gpt_oss,
    "gptj": dense.gptj,
    "granite": dense.llama,
    "kimi_k2": experts.deepseek_v3,
    "llama": dense.llama,
    "llama4_text": experts.llama4,
    "minimax_m2": experts.minimax_m2,
    "mistral": dense.mistral,
    "mixtral": experts.mixtral,
    "mpt": dense.mpt,
    "nemotron": dense.nemotron,
    "nemotron_h": hybrids.nemotron_h,
    "opt": dense.opt,
    "phi3": dense.phi3,
    "qwen2": dense.qwen2,
    "qwen2_moe": experts.qwen2_moe,
    "qwen3": dense.qwen3,
    "qwen3_5_moe_text": hybrids.qwen3_5_moe,
    "qwen3_5_text": hybrids.qwen3_5,
    "qwen3_moe": experts.qwen3_moe,
    "qwen3_next": hybrids.qwen3_next,
    "qwen3_vl_moe_text": experts.qwen3_vl_moe,
    "qwen3_vl_text": dense.qwen3,
    "t5": encoders.t5,
    "vit": encoders.vit,
}

# Multimodal types, and the type of the text model inside each.
TEXT_PARTS = {
    "kimi_k25": "kimi_k2",
    **{name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")},
}

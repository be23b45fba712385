"""What a layer saves for the backward pass, and the peak of a step, against real models of transformers and PEFT.

They run on the CPU, where SDPA is fused as it is on a GPU.
"""

import weakref

import pytest
from helpers import job

from flopcast import predict

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

BATCH, SEQ_LEN = 2, 256
SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {"head_dim": 64, "vocab_size": 512}
OWN_KEYS = {
    "gpt_neox": {"num_key_value_heads": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
ALL_LINEAR = ["q", "k", "v", "o", "gate", "up", "down"]
WHOLE_MODULES = {"embedding": ["embed_tokens"], "norms": ["input_layernorm", "post_attention_layernorm"]}
WHOLE_MODULES["head"] = ["lm_head"]


def config_of(model_type, layers):
    if model_type == "gpt2":
        dropout = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
        return {"model_type": model_type, "n_layer": layers, "n_embd": 128, "n_head": 2, "vocab_size": 512, **dropout}
    return {"model_type": model_type, "num_hidden_layers": layers, **SHAPE, **OWN_KEYS.get(model_type, {})}


def real_model(keys, train):
    config = transformers.AutoConfig.for_model(**keys, use_cache=False, pad_token_id=0)
    how = {"dtype": DTYPES[train.get("weight_dtype", "bf16")], "attn_implementation": train.get("attention", "sdpa")}
    model = transformers.AutoModelForCausalLM.from_config(config, **how)
    if "lora_rank" not in train:
        return model.train()
    peft, modules = pytest.importorskip("peft"), [f"{name}_proj" for name in train["lora_modules"]]
    whole = [name for module in train.get("modules_to_save", ()) for name in WHOLE_MODULES[module]]
    adapters = peft.LoraConfig(r=train["lora_rank"], target_modules=modules, modules_to_save=whole or None)
    return peft.get_peft_model(model, adapters).train()


def real_saved_bytes(model_type, layers, train):
    model, saved = real_model(config_of(model_type, layers), train), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=train.get("autocast", True))
    with autocast, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(torch.ones(BATCH, SEQ_LEN, dtype=torch.long))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)


def forecast_saved_bytes(model_type, layers, train):
    """A large vocabulary puts the peak in the loss, when every layer holds what it saved."""
    train = {"weight_dtype": "bf16"} | train | {"seq_len": SEQ_LEN, "global_batch": BATCH}
    model = config_of(model_type, layers) | {"vocab_size": 32768}
    result = predict(job(model, software="transformers", train=train, micro_batch=BATCH))
    return result.memory_breakdown_gib["activations"] * 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "train"),
    [
        ("llama", {}),
        ("llama", {"autocast": False}),
        ("llama", {"weight_dtype": "fp32"}),
        ("llama", {"attention": "eager"}),
        ("qwen3", {}),
        ("qwen3", {"weight_dtype": "fp32"}),
        ("gemma2", {"attention": "eager"}),
        ("gemma3_text", {}),
        ("phi3", {}),
        ("phi3", {"weight_dtype": "fp32"}),
        ("mixtral", {"weight_dtype": "fp32"}),
        ("qwen3_moe", {}),
        # The CPU's autocast leaves layer norms and pow in 16 bits, and CUDA's does not.
        *((model_type, {"autocast": False}) for model_type in ("gpt2", "gpt_neox", "phi")),
        ("llama", {"lora_rank": 16, "lora_modules": ["q", "v"]}),
        ("llama", {"lora_rank": 16, "lora_modules": ALL_LINEAR}),
        ("llama", {"lora_rank": 16, "lora_modules": ALL_LINEAR, "autocast": False}),
        ("llama", {"lora_rank": 16, "lora_modules": ALL_LINEAR, "weight_dtype": "fp32"}),
        ("llama", {"lora_rank": 16, "lora_modules": ["q", "v"], "modules_to_save": ["norms"]}),
    ],
    ids=str,
)
def test_a_layer_saves_what_the_real_one_does(model_type, train):
    real, forecast = (
        saved(model_type, 3, train) - saved(model_type, 2, train) for saved in (real_saved_bytes, forecast_saved_bytes)
    )
    assert forecast == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize(
    ("preset", "model_type"), [("gemma-2-9b", "gemma2"), ("gpt-oss-20b", "gpt_oss"), ("phi-3-mini", "phi3")]
)
def test_attention_is_eager_by_default_where_transformers_has_no_sdpa(preset, model_type):
    resolved = predict(job(preset, software="transformers")).job
    real = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    assert resolved.train.attention == ("sdpa" if real._supports_sdpa else "eager")


class Allocations(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.live, self.peak_bytes = {}, 0
        self.add(tensors)

    def add(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)):
            if storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))

    def __torch_dispatch__(self, op, types, args=(), keywords=None):
        result = op(*args, **(keywords or {}))
        self.add(tree_leaves(result))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "seq_len", "micro_batches", "recompute", "kernel"),
    [
        pytest.param(4096, 256, 1, "full", "fused", id="in the loss"),
        pytest.param(64, 256, 1, "none", "fused", id="in the last layer"),
        pytest.param(64, 256, 1, "full", "fused", id="in the first layer"),
        pytest.param(8192, 8, 2, "none", "fused", id="in the embedding"),
        pytest.param(8192, 8, 1, "none", "foreach", id="in the optimizer"),
    ],
)
def test_a_step_peaks_as_the_real_one_does(vocab, seq_len, micro_batches, recompute, kernel):
    assert_peaks_agree(config_of("llama", 4) | {"vocab_size": vocab}, {}, seq_len, micro_batches, recompute, kernel)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("modules", [["embedding"], ["head"], ["embedding", "head"]], ids=str)
def test_a_step_with_modules_to_save_peaks_as_in_peft(modules, is_tied):
    keys = config_of("llama", 2) | {"vocab_size": 8192, "tie_word_embeddings": is_tied}
    train = {"lora_rank": 16, "lora_modules": ["q", "v"], "modules_to_save": modules}
    assert_peaks_agree(keys, train, seq_len=4, micro_batches=2, recompute="none", kernel="fused")


def assert_peaks_agree(keys, train, seq_len, micro_batches, recompute, kernel):
    model, tokens = real_model(keys, train), torch.ones(BATCH, seq_len, dtype=torch.long)
    if recompute == "full":
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), **{kernel: True})
    with Allocations(model.parameters()) as allocations:
        for _ in range(2):  # the first step makes the moments
            for _ in range(micro_batches):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    train = train | {"seq_len": seq_len, "global_batch": BATCH * micro_batches, "optimizer_kernel": kernel}
    train |= {"weight_dtype": "bf16"}
    result = predict(job(keys, software="transformers", train=train, micro_batch=BATCH, recompute=recompute))
    assert result.peak_memory_gib * 2**30 == pytest.approx(allocations.peak_bytes, rel=0.04)

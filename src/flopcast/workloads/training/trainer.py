"""A job under the Hugging Face Trainer: what follows from the user's choices of autocast, sharding and kernels."""

import math
from collections.abc import Mapping

from msgspec import Struct, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.graph.autocast import Types
from flopcast.graph.core import Dtype
from flopcast.job.schema import Job, Train
from flopcast.software.eager import Updater, has_trait, updater
from flopcast.software.profile import TrainerFacts

QUANTISED = ("fp8", "int8", "nf4", "gptq-int4")
FUSED_LOSSES = frozenset({"cross_entropy", "linear_cross_entropy", "chunked_cross_entropy"})
QUANTISED_EXPERTS = (
    "The forecast quantises the experts too, as transformers 4 and Axolotl's quantize_moe_experts do. "
    "In transformers 5, bitsandbytes leaves them in 16 bits; leave out train.frozen_dtype for that."
)
TRL_TILE = (4096, 32768)  # the tokens and the words of the vocabulary that its chunked loss works on at once


class TrainerRun(Struct, frozen=True, kw_only=True):
    facts: TrainerFacts
    types: Types  # in the forward and backward passes
    trained_dtype: str  # of the trained weights, between steps
    copies_dtype: str  # likewise, of PEFT's copies of the modules_to_save
    state_dtypes: dict[str, str]  # by field of `train`, where the job leaves it out
    fused: frozenset[str]
    unfused: frozenset[str]  # of the `modules` in software/eager.toml
    update_kernel: str  # a key of `optimizers` in software/eager.toml
    library: str | None  # the one that shards, if any does

    @property
    def updater(self) -> Updater:
        return updater(self.update_kernel)

    @property
    def copies_ratio(self) -> float:
        """The bytes of a weight of the modules_to_save, over those of an adapter's."""
        return (2 if self.copies_dtype == "fp32" else 1) / (2 if self.trained_dtype == "fp32" else 1)

    @property
    def fuses_head(self) -> bool:
        return bool(self.fused & {"linear_cross_entropy", "chunked_cross_entropy"})

    @property
    def is_fsdp(self) -> bool:
        return self.library in ("fsdp", "fsdp2")

    @property
    def widens_adapter_inputs(self) -> bool:
        """PEFT casts the input to the adapter's type, except beside a quantised layer under autocast."""
        skips_cast = self.types.autocast and (self.types.is_quantised or "lora" in self.fused)
        return self.types.adapters == "fp32" and not skips_cast

    def loss_chunks(self, sizes: Mapping[str, int], seq_len: int) -> int:
        """Liger makes a chunk's logits as large as the hidden states. TRL's tile is taken over one sequence."""
        vocab = sizes.get("vocab", 1)
        if "chunked_cross_entropy" in self.fused:
            return math.ceil(vocab / TRL_TILE[1]) * math.ceil(seq_len / TRL_TILE[0])
        return math.ceil(vocab / sizes.get("embed", vocab)) if "linear_cross_entropy" in self.fused else 1


def has_adapter_units(job: Job) -> bool:
    """Whether FSDP1 wraps each LoRA matrix of this resolved job on its own."""
    is_sharded = (job.plan.zero or 0) >= 2 and (job.plan.dp or 1) > 1
    return bool(job.train and job.train.lora_rank and job.train.sharding_library == "fsdp" and is_sharded)


def with_choices(train: Train, half: str, facts: TrainerFacts, model_type: str, notes: Notes) -> Train:
    """The fields that only the Trainer has, and the formats of the weights, with their defaults."""
    defaults = facts.defaults(train, half)
    whys = {"weight_dtype": "as TRL and transformers 4 load them"} if defaults["weight_dtype"] == "fp32" else {}
    filled = {
        name: notes.default(f"train.{name}", getattr(train, name), value, whys.get(name, ""))
        for name, value in defaults.items()
    }
    if train.lora_rank:
        filled["frozen_dtype"] = notes.default("train.frozen_dtype", train.frozen_dtype, filled["weight_dtype"])
    if train.modules_to_save:  # PEFT copies them as they are loaded, but the loss scaler of fp16 needs fp32
        dtype = "fp32" if half == "fp16" and filled["autocast"] else filled["weight_dtype"]
        filled["modules_to_save_dtype"] = notes.default(
            "train.modules_to_save_dtype", train.modules_to_save_dtype, dtype
        )
    if has_trait(model_type, "lacks_sdpa"):
        filled["attention"] = notes.default("train.attention", train.attention, "eager", f"{model_type} has no SDPA")
    if train.attention == "unfused":
        notes.assume("softmax", "in 16 bits", "train.attention: eager gives that of transformers, in fp32")
    wide = [name for name in ("weight_dtype", "frozen_dtype") if filled.get(name) == "fp32"]
    if wide and filled["sharding_library"] == "deepspeed":
        notes.assume("weights", half, "DeepSpeed casts those that are loaded in fp32")
        filled |= dict.fromkeys(wide, half)
    elif wide and not filled["autocast"]:
        raise InputError("train.autocast: without it fp32 weights train in fp32, which is not modelled; set it.")
    return structs.replace(train, **filled)


def trainer_run(
    train: Train, half: str, facts: TrainerFacts, model_type: str, notes: Notes, *, is_sharded: bool
) -> TrainerRun:
    """PyTorch keeps gradients and moments in the type of their weights. DeepSpeed, and FSDP under autocast, differ."""
    library = train.sharding_library if is_sharded or train.sharding_library == "deepspeed" else None
    trained = str(train.lora_dtype if train.lora_rank else train.weight_dtype)
    is_cast_whole = library == "deepspeed" or bool(library and train.autocast)
    if library == "deepspeed":
        trained, state = half, {"grad_dtype": half, "master_dtype": "fp32", "optimizer_dtype": "fp32"}
    elif is_cast_whole:  # Accelerate upcasts what FSDP trains, which is then gathered and reduced in 16 bits
        trained, state = "fp32", {"grad_dtype": half, "master_dtype": "none", "optimizer_dtype": "fp32"}
    else:
        state = {"grad_dtype": trained, "master_dtype": "none", "optimizer_dtype": trained}
    moments, master = train.optimizer_dtype or state["optimizer_dtype"], train.master_dtype or state["master_dtype"]
    copy = "no master copy" if master == "none" else f"a master copy in {master}"
    notes.assume("trained weights", f"in {trained}, with moments in {moments} and {copy}", library or "")

    copies = trained if is_cast_whole else train.modules_to_save_dtype or trained

    def in_passes(dtype: str | None) -> Dtype:
        return "fp32" if dtype == "fp32" and not is_cast_whole else "half"

    types = Types(
        autocast=bool(train.autocast) and library != "deepspeed",
        loaded=in_passes(train.weight_dtype),
        matrices=in_passes(train.frozen_dtype or train.weight_dtype),
        adapters=in_passes(train.lora_dtype),
        trained=in_passes(copies),
        stream=in_passes(copies if "embedding" in (train.modules_to_save or ()) else train.weight_dtype),
        is_quantised=train.frozen_dtype in QUANTISED,
        shares_casts=has_trait(model_type, "merges_projections"),
    )
    kernel = "bitsandbytes" if moments == "int8" else str(train.optimizer_kernel)
    fused = frozenset(train.fused_kernels or ())
    modules = ["rms_norm", "rope", "gelu", "split_qkv", "unsort"]
    modules.append({"eager": "softmax", "sdpa": "transpose_after_sdpa"}.get(str(train.attention), "softmax_in_16_bits"))
    return TrainerRun(
        facts=facts,
        types=types,
        trained_dtype=trained,
        copies_dtype=copies,
        state_dtypes=state,
        fused=fused,
        unfused=frozenset() if train.compiled else frozenset(modules) - fused,
        update_kernel="adafactor" if train.optimizer == "adafactor" else kernel,
        library=library,
    )

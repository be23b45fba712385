"""What DeepSpeed refuses, beyond the `launch` table of its profile. Read in release 0.20.4, with transformers 5.27."""

from collections.abc import Iterator, Sequence

from flopcast.models.parts import Attention, Experts, Mlp, Part
from flopcast.workloads.training.launch.generic import Obstacle, offloads_only_checkpoints
from flopcast.workloads.training.legality import Rule
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.workload import Workload

# Model types whose every matrix AutoTP splits as the forecast does, and those for which AutoEP has a preset.
AUTOTP_TYPES = ("llama", "mistral", "qwen2", "qwen3", "nemotron", "granite", "gemma3_text")
AUTOEP_TYPES = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3")


def axes_needing_code(work: Workload) -> dict[str, str]:
    """What the script must bring for each axis that a model of transformers lacks as it is."""
    tower, has_adapters = work.model.spec.main, bool(work.train.lora_rank)
    needs = {"pp": "build the model as a PipelineModule"}
    if work.model_type not in AUTOTP_TYPES or has_adapters:
        needs["tp"] = "split the layers that AutoTP leaves whole, such as experts, adapters and the head"
    if work.model_type not in AUTOEP_TYPES or has_adapters:
        needs["ep"] = "build the experts from DeepSpeed's MoE layer, since AutoEP has no preset for them"
    if not tower.layers or not all(map(_suits_ulysses, tower.parts(Part))):
        needs["cp"] = "exchange heads for tokens in each layer, which Ulysses does only for plain causal attention"
    return needs


def _suits_ulysses(part: Part) -> bool:
    if isinstance(part, Attention):
        return part.mask.causal and part.positions == "rotary" and not (part.sinks or part.mask.top_keys)
    return isinstance(part, Mlp | Experts)


def obstacles(work: Workload) -> Iterator[Obstacle]:
    train, half = work.train, work.machine.runtime.half_unit
    if work.machine.cluster.chip.architecture.needs_xla:
        yield Obstacle("system.gpu", "it does not run on TPUs or Trainium; use maxtext")
    usual = {"weight_dtype": half, "master_dtype": "fp32", "optimizer_dtype": "fp32"}
    for name, dtype in usual.items():
        if getattr(train, name) != dtype:
            yield Obstacle(f"train.{name}", f"its JSON is written only with {dtype} there; leave it out")
    if train.grad_dtype not in (half, "fp32"):
        yield Obstacle("train.grad_dtype", f"under {half} it sums gradients in {half} or fp32; leave it out")


def split_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    has_tp, has_pp, has_cp = plans.tp > 1, plans.pp > 1, plans.cp > 1
    yield Rule(has_cp & has_tp, "it has no tp beside cp")
    yield Rule(has_cp & has_pp, "it has no pp beside cp")
    yield Rule(has_cp & (plans.ep > 1), "it has no ep beside cp")
    yield Rule(has_tp & (plans.ep > 1) & (plans.offload > 0), "it has no offload under tp with ep")
    yield offloads_only_checkpoints(plans)


def sharding_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    yield Rule((plans.zero == 0) & (work.train.grad_dtype == "fp32"), "it has no fp32 gradients under zero 0")

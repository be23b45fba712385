"""One copy of a model on its GPUs under one engine, and its degrees as a job's `plan` writes them."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Num, ceil_div
from flopcast.cost.pricing import KernelPricer, Runtime
from flopcast.cost.sizes import Sizes
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import Cluster
from flopcast.job.kernels import DispatchMode
from flopcast.job.schema import Split
from flopcast.lower.lowering import lower_forward
from flopcast.lower.placement import Layout, Recipes, Shape
from flopcast.lower.program import Forward
from flopcast.models.model import Model
from flopcast.precision.recipe import Recipe
from flopcast.software.engine import AllToAll, Engine, ExpertKernels

Role = Literal["both", "prefill", "decode"]


class Degrees(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1
    expert_tp: int = 1
    attention_dp: bool = False
    ep_overlap: bool = False  # a step runs as two half-batches, and each computes while the other's tokens travel

    @property
    def gpus(self) -> int:
        return self.tp * self.pp

    @property
    def attention_ranks(self) -> int:
        """The data-parallel ranks of attention, each of which keeps requests of its own."""
        return self.tp if self.attention_dp else 1

    @property
    def micro_batches(self) -> int:
        """The batches in flight at once: one for each attention rank and pipeline stage."""
        return self.attention_ranks * self.pp

    @property
    def outside_experts(self) -> "Degrees":
        """One split for all that run the same kernels outside the experts. Attention ranks each have whole weights."""
        tp = min(2, self.tp) if self.attention_dp else self.tp
        return Degrees(tp, self.pp, 1, tp if self.ep * self.expert_tp > 1 else 1, self.attention_dp)


class Draft(NamedTuple):
    """Speculative decoding. The draft model is as wide as the model, and shares its head."""

    tokens: int = 0
    acceptance: float = 0.0  # of each token, if those before it were accepted
    layers: int = 0

    @property
    def passes(self) -> int:
        """Of the draft model, in each step. N-gram drafts have none."""
        return self.tokens if self.layers else 0

    @property
    def gain(self) -> float:
        """Tokens that a step yields, on average (Leviathan et al. 2023)."""
        return sum(self.acceptance**accepted for accepted in range(self.tokens + 1))


class Replica(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    model: Model
    model_type: str
    cluster: Cluster
    runtime: Runtime
    engine: Engine
    degrees: Degrees
    recipe: Recipe  # of most weights
    recipes: tuple[Recipes, ...]  # of each of the model's blocks
    kv_width: float  # bytes per element of the cache
    expert_skew: float
    draft: Draft
    role: Role = "both"
    redundant_experts: int = 0  # at least
    moe_dispatch: str | None = None  # None is what the engine does by default
    scale_out: str = "infiniband"
    cuda_graphs: bool = True
    is_static: bool = False  # nothing joins a running batch
    prefill_tokens: float = 1.0  # of the mean request

    @property
    def family(self) -> str:
        return family_of(self.cluster.chip)

    @property
    def dispatches(self) -> bool:
        """Whether tokens must travel between attention ranks and the ranks of their experts."""
        return self.degrees.attention_dp and self.degrees.ep > 1

    @property
    def expert_slots(self) -> int:
        """The experts of a layer with their redundant copies, as many on each rank."""
        experts, ep = int(self.model.sizes.get("expert", 0)), self.degrees.ep
        return -(-(experts + self.redundant_experts) // ep) * ep if ep > 1 else experts

    @property
    def expert_copies(self) -> int:
        """The redundant ones. They come with a load balancer (EPLB), which places all experts by their popularity."""
        return self.expert_slots - int(self.model.sizes.get("expert", 0))

    @property
    def suited_all_to_all(self) -> AllToAll | None:
        """The first of the engine's kernels that suit this model, machine and pool."""
        facts = self.engine.launch
        return next((each for each in (facts.all_to_all, facts.other_all_to_all) if each and self._suits(each)), None)

    def _suits(self, kernels: AllToAll) -> bool:
        is_in_reach = self.degrees.tp <= self.cluster.tiers[0].gpus or self.scale_out in kernels.scale_out
        suits_model = self.model_type in kernels.model_types or not kernels.model_types
        suits_gemms = self.family in kernels.architectures and self.recipe.gemm in kernels.gemms
        suits_pool = self.role != "both" or not kernels.decode_backend
        suits_overlap = not (kernels.one_sided and self.degrees.ep_overlap)
        return is_in_reach and suits_model and suits_gemms and suits_pool and suits_overlap

    @property
    def gathers_tokens(self) -> bool:
        """Every rank gets every token, where an all-to-all would send each only to its experts."""
        if not self.dispatches or self.moe_dispatch:
            return self.dispatches and self.moe_dispatch == "all-gather"
        return self.engine.launch.gathers_tokens and not (self.suited_all_to_all and self.degrees.expert_tp == 1)

    @property
    def all_to_all(self) -> AllToAll | None:
        """The engine's kernels, if they are in use and their limits are known."""
        is_used = self.dispatches and not self.gathers_tokens and self.engine.launch.gathers_tokens
        return self.suited_all_to_all if is_used else None

    @property
    def dispatch_modes(self) -> tuple[DispatchMode, ...]:
        """The kernels that a step may use. DeepEP's normal ones cannot run in the CUDA graphs of a decode pool."""
        kernels = self.all_to_all
        if kernels.one_sided if kernels else self.degrees.tp <= self.cluster.tiers[0].gpus:
            return ("one-sided",)
        modes: dict[Role, tuple[DispatchMode, ...]] = {"prefill": ("normal",), "decode": ("low-latency",)}
        return modes.get(self.role, ("low-latency", "normal"))

    @property
    def dispatch_buffers(self) -> AllToAll | None:
        """The kernels in use, if they keep a buffer for each token of a decode step."""
        kernels = self.all_to_all
        return kernels if kernels and kernels.most_tokens and self.role != "prefill" else None

    @cached_property
    def expert_kernels(self) -> ExpertKernels:
        if self.recipe.gemm == "weight-only":
            return "weight-only"
        names = self.engine.kernels.experts
        keys = f"{self.family}_{self.recipe.gemm.replace('-', '_')}", self.family, "other"
        return next((names[key] for key in keys if key in names), "cutlass")

    @cached_property
    def fuses_all_reduce(self) -> bool:
        """Whether the all-reduce of a layer's output also adds the residual and applies the next norm."""
        degrees, has_nvlink = self.degrees, not self.cluster.chip.is_pcie
        is_reduced = 1 < degrees.tp <= self.cluster.tiers[0].gpus and not degrees.attention_dp
        return is_reduced and has_nvlink and self.family in self.engine.kernels.fuses_all_reduce

    @property
    def graph_sizes(self) -> tuple[float, float]:
        """The most requests of a decode step that replays a CUDA graph, and the most tokens of a step with a prompt."""
        if not self.cuda_graphs:
            return 0, 0
        usual = self.engine.defaults_on(self.cluster.chip.memory_bytes, self.family)
        is_capped = self.role != "decode"  # a decode pool has no prompts' activations, and so room for every graph
        return (is_capped and usual.graphed_requests(self.degrees.tp)) or math.inf, usual.prefill_graph_tokens

    @property
    def traits(self) -> tuple[str, ...]:
        """What an engine's costs may differ for."""
        architecture, family = self.cluster.chip.architecture, self.family
        cache = "fp8" if self.kv_width == 1 else "half"
        gemms = ("fp8", "fp8-rowwise") if self.recipe.gemm == "fp8-rowwise" else (self.recipe.gemm,)  # the same kernels
        has = {
            f"{self.expert_kernels}-experts": self.model.has_experts,
            "attention-dp": self.degrees.attention_dp,
            "eager": not self.cuda_graphs,
            "grace": architecture.host_cpu == "grace",
        }
        always = *dict.fromkeys((family, architecture.name)), *gemms, f"{family}-{cache}-cache"
        return *always, *(trait for trait, holds in has.items() if holds)

    def layout(self, block: int) -> Layout:
        """Blockwise fp8 quantises its activations in a kernel of its own."""
        shares_tokens, fuses_casts = not self.degrees.attention_dp, self.recipe.gemm != "fp8-blockwise"
        return Layout(training=False, recipes=self.recipes[block], fuses_casts=fuses_casts, shares_tokens=shares_tokens)

    @property
    def programs(self) -> list[Forward]:
        """Of each of the model's blocks."""
        return [lower_forward(block, self.layout(index)) for index, block in enumerate(self.model.blocks)]

    def layers(self) -> Iterator[tuple[Forward, int]]:
        """Each distinct layer, and how many there are of it."""
        inner = enumerate(self.programs[1:-1], 1)
        return ((program, self.model.layers.count(index)) for index, program in inner)

    def encoders(self, requests: Num = 1.0) -> Iterator[tuple[list[tuple[Forward, int]], Sizes]]:
        """Each tower's counted blocks, in 16 bits, and its sizes. If tp does not divide its heads, every GPU has it."""
        tp, layout = self.degrees.tp // self.degrees.attention_ranks, Layout(training=False)
        for encoder in self.model.encoders:
            blocks = [(lower_forward(block, layout), count) for block, count in encoder.counted_blocks()]
            degrees = {"tp": 1.0 if any(heads % tp for heads in encoder.sizes_of("heads")) else tp}
            yield blocks, Sizes({**encoder.sizes, "batch": requests * encoder.sizes["tiles"]}, degrees)

    def sizes(self, tokens: Num = 1.0, **dims: Num) -> Sizes:
        """With `dims` in place of the model's own."""
        degrees, own = self.degrees, self.model.sizes
        axes = {"tp": degrees.tp / degrees.attention_ranks, "ep": degrees.ep, "expert_tp": degrees.expert_tp}
        chunks = ceil_div(tokens, own.get("chunk", 1))
        return _MeanSizes({**own, "batch": 1.0, "seq": tokens, "chunks": chunks, **dims}, axes, dims)

    def pricer(self, sizes: Sizes) -> KernelPricer:
        """The timed kernel for blockwise fp8 experts is TensorRT-LLM's. The others run at the dense kernel's rate."""
        is_timed = self.recipe.gemm != "fp8-blockwise" or self.expert_kernels in ("cutlass", "trtllm-gen")
        return KernelPricer(structs.replace(self.runtime, grouped_kernels=is_timed), sizes)

    def attention_pricer(self, requests: Num, tokens: Num) -> KernelPricer:
        """For so many requests, each with a prompt or a context of so many tokens."""
        runtime = structs.replace(self.runtime, kv_width=self.kv_width, query_tokens=1 + self.draft.tokens)
        return KernelPricer(runtime, self.sizes(batch=requests, seq=tokens))


def family_of(chip: Chip) -> str:
    """Its architecture without the variant, as `blackwell` for `blackwell-ultra`."""
    return chip.architecture.name.partition("-")[0]


class _MeanSizes(Sizes):
    """Dimensions that are averages over many steps are not rounded up."""

    def __init__(self, dims: Mapping[str, Num], degrees: Mapping[str, Num], means: Mapping[str, Num]) -> None:
        super().__init__(dims, degrees)
        self._means = means

    def elements(self, shape: Shape) -> Num:
        if shape and shape[-1][0] in self._means:
            dim, axes = shape[-1]
            return self.elements(shape[:-1]) * self.dims[dim] / self.degree(axes)
        return super().elements(shape)


def degrees_of(split: Split, model: Model, notes: Notes, field: str = "plan") -> Degrees:
    """For `run`: a degree left out is 1, but the experts' degrees fill tp."""
    tp, pp = (notes.default(f"{field}.{axis}", getattr(split, axis), 1) for axis in ("tp", "pp"))
    degrees = Degrees(tp, pp, split.ep or 1, attention_dp=bool(split.attention_dp))
    if model.has_experts:
        ep = notes.default(f"{field}.ep", split.ep, max(1, tp // (split.expert_tp or tp)))
        expert_tp = notes.default(f"{field}.expert_tp", split.expert_tp, max(1, tp // ep))
        attention_dp = notes.default(f"{field}.attention_dp", split.attention_dp, False)
        degrees = Degrees(
            tp, pp, ep, expert_tp, attention_dp and tp > 1, bool(split.ep_overlap and attention_dp and ep > 1)
        )
    if problem := impossible(degrees, model):
        raise InputError(f"{field}.{problem}.")
    return degrees


def impossible(degrees: Degrees, model: Model) -> str | None:
    """The field, the cause and a way out."""
    tp, pp, ep, expert_tp, attention_dp, _ = degrees
    layers, heads, experts = len(model.layers), model.sizes.get("heads", tp), model.sizes.get("expert", 1)
    if not model.has_experts and (ep > 1 or attention_dp):
        return f"{'ep' if ep > 1 else 'attention_dp'}: the model has no experts to share; leave it out, or use dp"
    if model.has_experts and ep * expert_tp != tp:
        return f"ep: ep {ep} x expert_tp {expert_tp} regroup the tp GPUs, but tp is {tp}; set tp to {ep * expert_tp}"
    if ep > experts:
        return f"ep: {ep} exceeds the {experts} experts; lower it"
    if pp > layers:
        return f"pp: {pp} exceeds the {layers} layers; lower it"
    if heads % tp and not attention_dp:
        return f"tp: {heads} attention heads do not divide by tp {tp}; choose a divisor"
    return None


def written(degrees: Degrees, replicas: int, model: Model) -> dict[str, Any]:
    fields = degrees._asdict() if model.has_experts else {"tp": degrees.tp, "pp": degrees.pp}
    return {"dp": replicas, **fields, "ep_overlap": degrees.ep_overlap or None}

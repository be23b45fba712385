"""Megatron-LM's flags, with the defaults of megatron/training/arguments.py."""

import re

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read.common import Rate, expanded, layers_of, put_network, put_pipeline, put_recompute
from flopcast.interop.launch.read.deepspeed import Stage, put_zero
from flopcast.interop.launch.read.megatron_network import hybrid_stages, is_deepspeeds, read_network
from flopcast.job.schema import LayerCount, Length

FP8_RECIPES = {"delayed": "fp8-tensorwise", "tensorwise": "fp8-tensorwise", "blockwise": "fp8-blockwise"}
FP8_RECIPES |= {"mxfp8": "mxfp8"}
SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
CP_STYLES = {"p2p": "ring", "a2a": "all-to-all", "all_gather": "all-gather", "allgather": "all-gather"}
DISPATCHERS = {"allgather": "all-gather", "alltoall": "all-to-all", "alltoall_seq": "all-to-all", "flex": None}
_FLEX_BACKENDS = {"deepep": "deepep", "deepepv2": "deepep", "hybridep": "hybridep", "ncclep": "hybridep"}
_GRAPHS = {"none": False, "local": "layers", "transformer_engine": "layers", "full_iteration": True}
_CONTAINERS = {"25.11": "megatron@0.15", "26.04": "megatron@0.17"}  # the last tag that each release describes
SMALL_OPS = ("layernorm", "moe_act", "mla_up_proj")  # what `selective` recomputes in a mixture of experts


def read_megatron(options: Options, draft: Draft) -> None:
    draft.job["software"] = _release(draft)
    put_network(options, draft, read_network)
    tp, pp, cp = (options.degree(f"--{axis}-parallel-size") for axis in ("tensor-model", "pipeline-model", "context"))
    ulysses = options.degree("--ds-sequence-parallel-size")
    cp *= ulysses
    _read_train(options, draft)
    dp = draft.split(tp=tp, pp=pp, cp=cp)
    _read_batch(options, draft, dp)
    _read_pipeline(options, draft, pp)
    _read_sharding(options, draft, dp and dp * cp)
    put_experts(options, draft, "--", tp)
    put_cuda_graphs(options, draft, "--")
    _read_recompute(options, draft)
    is_split = options.switch("--sequence-parallel") and tp > 1
    draft.put("plan", sequence_parallel=is_split, tp_overlap=options.switch("--tp-comm-overlap") and is_split)
    styles = CP_STYLES | {"a2a+p2p": "ring"}
    draft.put(
        "plan", cp_style=options.choice("--cp-comm-type", styles, "a2a" if ulysses > 1 else "p2p") if cp > 1 else None
    )
    if cp > 1 and options.word("--cp-comm-type") == "a2a+p2p":
        options.unread("--cp-comm-type")
    if options.switch("--deepspeed"):
        draft.job["software"] = "deepspeed"
        for name in ("cuda_graphs", "moe_dispatch"):  # its own layers have neither choice
            draft.job["train"].pop(name, None)
        put_zero(options, draft, options.get("--zero-stage", Stage))


def _release(draft: Draft) -> str:
    """That of the NeMo container which the command starts, as in `srun --container-image nvcr.io/nvidia/nemo:25.11`."""
    tag = re.search(r"nvidia/nemo:(\d\d\.\d\d)", " ".join(draft.launcher))
    name = next((name for last, name in _CONTAINERS.items() if tag and tag[1] <= last), "megatron")
    if tag and not draft.is_given("software"):
        draft.notes.assume("software", name, f"the nearest to the container nemo:{tag[1]}")
    return name


def put_experts(options: Options, draft: Draft, prefix: str, tp: int) -> None:
    """NeMo's keys have the names of Megatron's flags."""
    ep = options.degree(f"{prefix}expert-model-parallel-size {prefix}moe-expert-parallel-size")
    expert_tp = options.size(f"{prefix}expert-tensor-parallel-size")
    overlaps = options.switch(f"{prefix}overlap-moe-expert-parallel-comm")
    is_grouped = options.switch(f"{prefix}moe-grouped-gemm")
    kind, backend = f"{prefix}moe-token-dispatcher-type", f"{prefix}moe-flex-dispatcher-backend"
    if prefix != "--":  # as they appear under `assumed`
        kind, backend = kind.replace("-", "_"), backend.replace("-", "_")
    options.has(f"{kind} {backend}")
    if not ((model := draft.model()) and model.has_experts):
        draft.put("plan", ep=ep if ep > 1 else None)
        return
    draft.put("plan", ep=ep, expert_tp=expert_tp or tp, ep_overlap=overlaps)
    if options.switch(f"{prefix}moe-pad-expert-input-to-capacity"):
        draft.put("train", capacity_factor=options.get(f"{prefix}moe-expert-capacity-factor", Rate))
    if not is_grouped:
        draft.notes.warn("Grouped GEMM is off, but the forecast assumes that it is on; the run may be slower.")
    if ep > 1:
        dispatch = options.choice(kind, DISPATCHERS, "allgather")
        draft.put("train", moe_dispatch=dispatch or options.choice(backend, _FLEX_BACKENDS, "deepep"))


def put_cuda_graphs(options: Options, draft: Draft, prefix: str) -> None:
    """Earlier releases have a switch for each implementation, and name the whole iteration as a scope."""
    scopes = f"{prefix}cuda-graph-modules {prefix}cuda-graph-scope"
    graphs, modules = options.choice(f"{prefix}cuda-graph-impl", _GRAPHS), set(options.items(scopes)) - {"full"}
    if options.switch(f"{prefix}enable-cuda-graph") | options.switch(f"{prefix}external-cuda-graph"):
        graphs = "layers"
    if graphs and "full_iteration" in modules:
        graphs = True
    elif graphs and modules and not (modules & {"attn", "mamba"} and modules & {"mlp", "moe", "moe_router"}):
        options.unread(*scopes.split())
    draft.put("train", cuda_graphs=graphs or False)


def _read_batch(options: Options, draft: Draft, dp: int | None) -> None:
    micro, batch = options.size("--micro-batch-size"), options.get("--global-batch-size", Length)
    draft.need("plan.micro_batch", micro)
    if options.has("--rampup-batch-size"):
        draft.notes.assume("train.global_batch", "the size after the ramp")
    if steps := options.items("--step-batch-size-schedule"):
        last = steps[-1].rpartition(":")[2]
        batch = batch or (int(last) if last.isdecimal() and len(last) < 9 else None)
        draft.notes.assume("train.global_batch", "the size at the end of its schedule")
    if batch is None and micro and dp:
        batch = draft.notes.default("--global-batch-size", None, micro * dp, "micro-batch x dp")
    if batch or not micro:
        draft.need("train.global_batch", batch)


def _read_train(options: Options, draft: Draft) -> None:
    draft.need("train.seq_len", options.get("--seq-length --encoder-seq-length", Length))
    is_bf16, is_fp16 = options.switch("--bf16"), options.switch("--fp16")
    precision = half = "bf16" if is_bf16 else "fp16" if is_fp16 else None
    is_fp8 = bool(options.word("--fp8-format")) | options.switch("--fp8-hybrid --fp8-e4m3")
    recipe = options.choice("--fp8-recipe", FP8_RECIPES, "delayed" if is_fp8 else None)
    if options.word("--fp4-format"):
        precision = options.choice("--fp4-recipe", {"nvfp4": "nvfp4"}, "nvfp4")
    elif is_fp8:
        precision = recipe
    draft.need("train.precision", precision, "without --bf16 or --fp16 it trains in fp32, which is not covered")

    main_grads = options.word("--main-grads-dtype --megatron-fsdp-main-grads-dtype") or "fp32"
    in_fp32 = options.switch("--accumulate-allreduce-grads-in-fp32") or (not is_fp16 and main_grads == "fp32")
    master = options.word("--main-params-dtype --megatron-fsdp-main-params-dtype")
    moments = {options.word(name) or "fp32" for name in ("--exp-avg-dtype", "--exp-avg-sq-dtype")}
    if len(moments) > 1:
        options.unread("--exp-avg-dtype", "--exp-avg-sq-dtype")
    # Megatron-DeepSpeed's own layers are its default.
    is_local = options.word("--transformer-impl", "local" if is_deepspeeds(options) else None) == "local"
    is_local &= not any(options.switch(f"--use-flash-attn{each}") for each in ("", "-v1", "-v2", "-triton", "-builder"))
    is_unfused = options.word("--attention-backend") in ("unfused", "local") or is_local
    dropouts = [options.get(f"--{name}-dropout", Rate, 0.1) for name in ("hidden", "attention")]
    if keeps_fp32_logits(options):
        draft.notes.warn("Add --cross-entropy-fusion-impl te, or the loss keeps fp32 logits that are not forecast.")
    gathers_fp8 = options.switch("--fp8-param-gather")
    optimizers = {"adam": None, "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}
    draft.put(
        "train",
        attention="unfused" if is_unfused else "flash",
        grad_dtype="fp32" if not options.switch("--grad-reduce-in-bf16") and in_fp32 else half,
        weight_dtype=("fp8" if gathers_fp8 else "bf16") if is_fp8 else None,
        master_dtype=master if master not in ("", "auto") else None,
        optimizer_dtype=moments.pop() if len(moments) == 1 and "fp32" not in moments else None,
        optimizer=options.nearest("--optimizer", optimizers),
        dropout=any(dropouts),
        fused_cross_entropy=options.switch("--cross-entropy-loss-fusion"),
        clip_gradients=False if options.get("--clip-grad", Rate) == 0 else None,
    )


def keeps_fp32_logits(options: Options) -> bool:
    """Only Transformer Engine's fused loss writes the gradient over the 16-bit logits."""
    return options.switch("--cross-entropy-loss-fusion") and options.word("--cross-entropy-fusion-impl") != "te"


def _read_pipeline(options: Options, draft: Draft, pp: int) -> None:
    layers, virtual = layers_of(draft) or 0, options.degree("--num-virtual-stages-per-pipeline-rank")
    ends = [options.switch(f"--account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")]
    first, last = (options.get(f"--decoder-{end}-pipeline-num-layers", LayerCount) for end in ("first", "last"))
    chunks = None
    if per_chunk := options.size("--num-layers-per-virtual-pipeline-stage"):
        virtual, spare = divmod(layers + sum(ends), pp * per_chunk)
        if spare or not virtual:
            problem = f"{layers + sum(ends)} layers are not a multiple of pp {pp} x {per_chunk}"
            raise InputError(f"--num-layers-per-virtual-pipeline-stage: {problem}; change one of them.")
    if layout := options.word("--pipeline-model-parallel-layout"):
        chunks = [piece.count("t") for piece in expanded(layout, "--pipeline-model-parallel-layout").split("|")]
        virtual, spare = divmod(len(chunks), pp)
        if spare:
            problem = f"its {len(chunks)} stages are not a multiple of pp {pp}"
            raise InputError(f"--pipeline-model-parallel-layout: {problem}; change one of them.")
    elif len(stages := hybrid_stages(options)) > 1:
        virtual, spare = divmod(len(stages), pp)
        if spare:
            problem = f"its {len(stages)} stages are not a multiple of pp {pp}"
            raise InputError(f"--hybrid-layer-pattern: {problem}; change one of them.")
        # A model that the user names may count its layers in another way.
        chunks = [len(stage) for stage in stages] if sum(map(len, stages)) == layers else None
    elif pp > 1 and (any(ends) or first is not None or last is not None):
        chunks = stages_between(layers, pp, first, last, *ends)
    put_pipeline(draft, pp, chunks, virtual)


def stages_between(layers: int, pp: int, first: int | None, last: int | None, embedding: bool, loss: bool) -> list[int]:
    """The layers of each GPU, where the first and the last have their own count or one layer less."""
    own = [count for count in (first, last) if count is not None]
    embedding_layers, loss_layers = int(embedding), int(loss)
    rest, others = layers + embedding_layers + loss_layers - sum(own), min(pp, layers + 2) - len(own)
    if pp > layers + 2 or rest < 0 or (rest % others if others else rest):
        problem = f"the {rest} layers that the ends leave do not divide over {pp - len(own)} stages"
        raise InputError(f"plan.pp: {problem}; change the first or the last stage's layers.")
    stages = [rest // max(1, others)] * pp
    stages[0] = stages[0] - embedding_layers if first is None else first
    stages[-1] = stages[-1] - loss_layers if last is None else last
    return stages


def _read_sharding(options: Options, draft: Draft, replicas: int | None) -> None:
    zero = int(options.switch("--use-distributed-optimizer") or options.word("--optimizer") == "dist_muon")
    is_fsdp = options.switch("--use-megatron-fsdp --use-custom-fsdp")
    strategy = options.choice("--data-parallel-sharding-strategy", SHARDING, "optim_grads_params" if is_fsdp else None)
    zero = strategy if is_fsdp else zero
    if options.switch("--use-torch-fsdp2"):
        zero = 2 if options.switch("--torch-fsdp2-no-reshard-after-forward") else 3
    reduces, gathers = options.switch("--overlap-grad-reduce"), options.switch("--overlap-param-gather")
    if zero == 1 and reduces and not gathers:
        note_exposed_gather(draft, "--overlap-param-gather")
    copies = options.degree("--num-distributed-optimizer-instances")
    group = max(1, replicas // copies) if zero and replicas and copies > 1 else None
    draft.put("plan", zero=zero, shard_group=group, dp_overlap=reduces or zero > 1)
    draft.put("plan", offload="optimizer" if options.switch("--optimizer-cpu-offload") else None)
    offloaded = options.get("--cpu-offloading-num-layers", LayerCount)
    if offloaded and offloaded + 1 >= (layers_of(draft) or 0):
        draft.put("plan", offload_activations=True)
    else:
        options.unread("--cpu-offloading-num-layers")


def note_exposed_gather(draft: Draft, option: str) -> None:
    draft.notes.warn(f"Without {option} the weights' gather is exposed, but the forecast hides it.")


def _read_recompute(options: Options, draft: Draft) -> None:
    mode = options.choice("--recompute-granularity", {"full": "full", "selective": "selective"}) or "none"
    mode = "selective" if options.switch("--recompute-activations") else mode
    mode = "full" if options.switch("--checkpoint-activations") else mode
    method, count = options.word("--recompute-method"), options.get("--recompute-num-layers", LayerCount)
    if not put_checkpointing(draft, mode, method, count, options.items("--recompute-modules")):
        options.unread("--recompute-modules", "--recompute-num-layers")


def put_checkpointing(draft: Draft, mode: str, method: str, count: int | None, modules: list[str]) -> bool:
    """False if the forecast can only come near."""
    if mode == "selective":
        has_experts, chosen = "expert_tp" in draft.job["plan"], set(modules or ["core_attn"])
        if has_experts and chosen == {"core_attn"} and draft.job["train"]["attention"] == "flash":
            draft.notes.assume("plan.recompute", "none", "recomputing flash attention alone frees next to nothing")
            mode = "none"
        put_recompute(draft, mode)
        return mode == "none" or (chosen <= {*SMALL_OPS, "core_attn"} if has_experts else chosen == {"core_attn"})
    in_blocks = mode == "full" and method == "block" and count is not None
    put_recompute(draft, mode, (count or 0) * draft.job["plan"].get("virtual_stages", 1) if in_blocks else None)
    return mode == "none" or in_blocks or (count or 1) == 1

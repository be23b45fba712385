"""torchtitan's settings: as a Python recipe for release 0.4, or as the TOML of 0.2 where 0.4 lacks the precision."""

import json
from itertools import accumulate, groupby, product

from flopcast.bundled import bundled
from flopcast.launch.networks import network_of
from flopcast.launch.read.torchtitan import CONTEXT, FP8_RECIPES, TOKENS, flavor_config, spellings, torchtitan_chunks
from flopcast.launch.text import Settings
from flopcast.launch.write.common import Planned, refusal, refuse_lora
from flopcast.models.sources import load_model
from flopcast.notes import Notes

TOOL = "torchtitan"
_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}
_REMATS = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}
_FQNS = "parallelism.module_fqns_per_model_part parallelism.pipeline_parallel_module_fqns_per_model_part"
MOST_LESS_LAYERS = 8
_RECIPE = """\
{title}
# Save it as recipe.py, set hf_assets_path and the data, and run this on every node:
# {torchrun} -m torchtitan.train --module recipe --config plan
{imports}


def plan() -> Trainer.Config:
    parallelism = ParallelismConfig(
{parallelism}
    )
    model = build_model_config({model})
{after_model}    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=TrainingConfig(
{training}
        ),
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])),
{sections}
    )
    return {returned}"""
_HOMES = {
    "components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "components.data.text_datasets": "DATASETS",
    "components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "components.optim": "AdamW Optim OptimizersContainer",
    "config": "DebugConfig TrainingConfig",
    "config.parallelism": "ParallelismConfig",
    "config.transform": "AsyncTensorParallelTransform ContextParallelTransform MXFP8LinearConverter apply_transforms",
    "distributed.activation_remat": "DefaultActivationRematConfig FullActivationRematConfig",
    "distributed.context_parallel": "HeadTailCPLoadBalancer",
    "models.common.attention": "FlexInnerAttention MLAAttention SlidingWindowFlexInnerAttention",
    "models.common.attention.cp_attention": "AllGatherKVFlexInnerAttention AllGatherKVSlidingWindowFlexInnerAttention",
    "models.common.attention.cp_mla": "AllGatherKVMLAFlexAttention",
    "trainer": "Trainer",
}


def torchtitan_layout(job: Planned, counts_tokens: bool) -> Settings:
    """Newer releases count a batch in tokens, and older ones in sequences."""
    plan, train, is_piped = job.plan, job.train, job.plan.pp > 1
    copies = job.copies if plan.zero else plan.dp
    if (not plan.zero and plan.cp > 1) or plan.dp % copies:
        raise refusal(TOOL, "plan.shard_group" if plan.zero else "plan.zero", "it always shards over all of cp")
    layout = {
        spellings("data_parallel_replicate_degree"): copies,
        f"{spellings('data_parallel_shard_degree')} training.data_parallel_degree": plan.dp // copies,
        spellings("fsdp_reshard_after_forward"): "never" if plan.zero == 2 else "default",
        **{spellings(f"{name}_parallel_degree"): getattr(plan, axis) for axis, name in _AXES.items()},
        spellings("pipeline_parallel_schedule"): _SCHEDULES[plan.schedule] if is_piped else None,
        **_stages(job, "lm_head" if counts_tokens else "output"),
        "training.enable_cpu_offload": bool(plan.offload),
        "activation_checkpoint.mode": plan.recompute,
    }
    if counts_tokens:
        return layout | {
            TOKENS: plan.micro_batch * train.seq_len,
            "training.num_tokens_per_train_step": train.global_batch * train.seq_len,
            "parallelism.num_pp_microbatches": job.micro_batches if is_piped else None,
            "parallelism.enable_sequence_parallel": plan.sequence_parallel or plan.tp == 1,
            "compile.enable_async_tensor_parallel": plan.tp_overlap and plan.tp > 1,
        }
    return layout | {
        "training.local_batch_size training.batch_size": plan.micro_batch * (job.micro_batches if is_piped else 1),
        "training.global_batch_size": train.global_batch,
        "parallelism.pipeline_parallel_microbatch_size": plan.micro_batch if is_piped else None,
        "parallelism.expert_tensor_parallel_degree": plan.expert_tp if (plan.ep or 1) > 1 else None,
        spellings("enable_async_tensor_parallel"): plan.tp_overlap and plan.tp > 1,
        **({"activation_checkpoint.selective_ac_option": "op"} if plan.recompute == "selective" else {}),
    }


_AXES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}


def _stages(job: Planned, head: str) -> Settings:
    """Its own rule for the split where that gives the plan's, and else every stage's modules by name."""
    keys = [f"parallelism.pipeline_parallel_{each}" for each in ("first_stage_less_layers", "last_stage_less_layers")]
    keys += ["parallelism.pipeline_parallel_layers_per_stage", _FQNS]
    if job.plan.pp == 1:
        return dict.fromkeys(keys)
    chunks, layers = job.chunks(), len(job.decoder.layers)
    for first, last in product(range(MOST_LESS_LAYERS), repeat=2):
        size = -(-(layers + first + last) // len(chunks)) if job.plan.virtual_stages > 2 else None
        gives_count = size is None or -(-(layers + first + last) // size) == len(chunks)
        if gives_count and torchtitan_chunks(layers, len(chunks), first, last) == chunks:
            return dict(zip(keys, (first, last, size, None), strict=True))
    parts = [
        [f"layers.{n}" for n in range(end - count, end)] for count, end in zip(chunks, accumulate(chunks), strict=True)
    ]
    parts[0], parts[-1] = ["tok_embeddings", *parts[0]], [*parts[-1], "norm", head]
    return dict.fromkeys(keys) | {_FQNS: parts}


def is_toml(job: Planned) -> bool:
    return job.train.precision in FP8_RECIPES.values()


def torchtitan_text(job: Planned) -> str:
    refuse_lora(job, TOOL)
    plan, train = job.plan, job.train
    name, flavor = _flavor(job)
    if train.precision == "fp16":
        raise refusal(TOOL, "train.precision", "it has no fp16; use bf16")
    if train.optimizer != "adam":
        raise refusal(TOOL, "train.optimizer", f"only its AdamW is written, not {train.optimizer}; use adam")
    if plan.pp > 1 and job.decoder.style.tied:
        raise refusal(TOOL, "plan.pp", "it has no pipeline for a model with tied embeddings; set pp to 1")
    if is_toml(job):
        job.notes.warn(f"torchtitan 0.4 has no {train.precision}, so this is a TOML file for release 0.2.")
        return _toml(job, name, flavor)
    if plan.ep and plan.ep < plan.tp:
        raise refusal(TOOL, "plan.ep", f"it needs ep of at least tp {plan.tp}; raise ep, or lower tp")
    if train.seq_len > (most := bundled("launch/torchtitan.toml")["contexts"][name]):
        raise refusal(TOOL, "train.seq_len", f"its {name} has {most:,} positions; lower it")
    return _recipe(job, name, flavor)


def _flavor(job: Planned) -> tuple[str, str]:
    facts = bundled("launch/torchtitan.toml")
    wanted = network_of(job.decoder)._replace(length=None, extra_tokens=0)
    for name in facts["contexts"]:
        for flavor in facts["flavors"][name]:
            known = load_model(flavor_config(name, flavor) or {}, Notes()).decoder
            if network_of(known)._replace(length=None) == wanted and known.style == job.decoder.style:
                return name, flavor
    flavors = "; ".join(f"{name} {', '.join(facts['flavors'][name])}" for name in facts["contexts"])
    raise refusal(TOOL, "model", f"{job.result.model_name} is none of its flavors, which are {flavors}")


def _toml(job: Planned, name: str, flavor: str) -> str:
    train = job.train
    recipe = next(key for key, each in FP8_RECIPES.items() if each == train.precision)
    settings = {"model.name": name, "model.flavor": flavor, "model.converters": ["quantize.linear.float8"]}
    settings |= {"training.seq_len": train.seq_len, "training.dtype": _dtype(job), "compile.enable": train.compiled}
    float8 = {"filter_fqns": ["output", "router.gate"]}
    float8 |= {"enable_fsdp_float8_all_gather": True} if recipe == "tensorwise" else {"recipe_name": recipe}  # type: ignore[dict-item]
    settings |= {f"quantize.linear.float8.{key}": value for key, value in float8.items()}
    settings |= {key.split()[0]: value for key, value in torchtitan_layout(job, False).items() if value is not None}
    lines = [job.title("torchtitan 0.2"), "# Set model.hf_assets_path and training.dataset."]
    for section, keys in groupby(
        sorted(settings, key=lambda key: key.rpartition(".")[0]), lambda key: key.rpartition(".")[0]
    ):
        lines += ["", f"[{section}]", *(f"{key.rpartition('.')[2]} = {json.dumps(settings[key])}" for key in keys)]
    return "\n".join(lines)


def _dtype(job: Planned) -> str:
    return "bfloat16" if job.train.weight_dtype == "bf16" else "float32"


def _recipe(job: Planned, name: str, flavor: str) -> str:
    plan, train = job.plan, job.train
    layout = {key.split()[-1 if key == _FQNS else 0]: each for key, each in torchtitan_layout(job, True).items()}
    layout |= {CONTEXT: train.seq_len, "training.dtype": _dtype(job), "training.disable_cuda_graphs": True}
    source = {key: json.dumps(each) if isinstance(each, str | list) else each for key, each in layout.items()}
    source["parallelism.context_parallel_load_balancer"] = "HeadTailCPLoadBalancer.Config()" if plan.cp > 1 else None

    def keywords(section: str, indent: int) -> str:
        own = {key.partition(".")[2]: each for key, each in source.items() if key.startswith(section)}
        return "\n".join(f"{' ' * indent}{key}={each}," for key, each in own.items() if each is not None)

    loss = f"CrossEntropyLoss.Config(global_vocab_size={job.decoder.sizes['vocab']})"
    adam = 'OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])'
    source |= {
        "config.loss": f"ChunkedLossWrapper.Config(num_chunks={chunks}, loss_fn={loss})"
        if (chunks := train.loss_chunks)
        else loss,
        "config.optim": f"Optim.Config(optimizer={adam})",
        "config.activation_remat": f"{remat}()" if (remat := _REMATS[plan.recompute]) else "None",
        "config.debug": 'DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"])' if plan.offload else None,
    }
    model = [f'"{flavor}"', f"seq_len={train.seq_len}", "parallelism=parallelism"]
    model += ['attn_backend="flex"'] * (plan.cp > 1) + ["converters=[MXFP8LinearConverter.Config()]"] * (
        train.precision == "mxfp8"
    )
    transforms = "".join(f"\n        {each}," for each in _transforms(job, name))
    parts = {
        "title": job.title("torchtitan 0.4"),
        "torchrun": job.torchrun(),
        "parallelism": keywords("parallelism.", 8),
        "model": ", ".join(model),
        "after_model": "" if train.compiled else "    model.local_compile_regions = []\n",
        "training": keywords("training.", 12),
        "sections": keywords("config.", 8),
        "returned": f"apply_transforms(config, [{transforms}\n    ])" if transforms else "config",
    }
    body, homes = _RECIPE.format(**parts | {"title": ""}, imports=""), _HOMES | {f"models.{name}": "build_model_config"}
    words = set("".join(each if each.isalnum() or each == "_" else " " for each in body).split())
    used = {home: [each for each in names.split() if each in words] for home, names in sorted(homes.items())}
    imports = "\n".join(f"from torchtitan.{home} import {', '.join(names)}" for home, names in used.items() if names)
    return _RECIPE.format(**parts, imports=imports)


def _transforms(job: Planned, name: str) -> list[str]:
    transforms = []
    if job.plan.tp_overlap and job.plan.tp > 1:
        transforms.append(
            "AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)"
        )
    if job.plan.cp > 1:
        kinds = ["FlexInnerAttention", *["SlidingWindowFlexInnerAttention"] * (name == "gpt_oss")]
        pairs = ", ".join(f"{each}: AllGatherKV{each}" for each in kinds)
        transforms.append(f"ContextParallelTransform(inner_attention_map={{{pairs}}})")
    return transforms

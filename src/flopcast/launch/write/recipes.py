"""A Python recipe for torchtitan 0.4."""

import json

from flopcast.launch.read.torchtitan import CONTEXT
from flopcast.launch.write.common import Planned
from flopcast.launch.write.torchtitan_layout import FQNS, dtype_of, torchtitan_layout

_REMATS = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}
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
{after_model}    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=TrainingConfig(
{training}
        ),
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])),
{sections}
    )"""
_HOMES = {
    "components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "components.data.text_datasets": "DATASETS",
    "components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "components.optim": "AdamW Optim OptimizersContainer",
    "config": "DebugConfig TrainingConfig",
    "config.parallelism": "ParallelismConfig",
    "config.transform": "AsyncTensorParallelTransform ContextParallelTransform MXFP8LinearConverter "
    "transform_model_config_",
    "distributed.activation_remat": "DefaultActivationRematConfig FullActivationRematConfig",
    "distributed.context_parallel": "HeadTailCPLoadBalancer",
    "models.common.attention": "FlexInnerAttention MLAAttention SlidingWindowFlexInnerAttention",
    "models.common.attention.cp_attention": "AllGatherKVFlexInnerAttention AllGatherKVSlidingWindowFlexInnerAttention",
    "models.common.attention.cp_mla": "AllGatherKVMLAFlexAttention",
    "trainer": "Trainer",
}


def recipe_text(job: Planned, name: str, flavor: str) -> str:
    plan, train = job.plan, job.train
    layout = {key.split()[-1 if key == FQNS else 0]: each for key, each in torchtitan_layout(job, True).items()}
    layout |= {CONTEXT: train.seq_len, "training.dtype": dtype_of(job), "training.disable_cuda_graphs": True}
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
        "after_model": "    model.local_compile_regions = []\n" * (not train.compiled)
        + f"    model = transform_model_config_(model, [{transforms}\n    ])\n" * bool(transforms),
        "training": keywords("training.", 12),
        "sections": keywords("config.", 8),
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
        pairs = "MLAAttention: AllGatherKVMLAFlexAttention" if name == "deepseek_v3" else pairs
        transforms.append(f"ContextParallelTransform(inner_attention_map={{{pairs}}})")
    return transforms

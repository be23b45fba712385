"""What the Hugging Face Trainer refuses, beyond the `launch` table of its profile. Read in release 5.27."""

from collections.abc import Iterator, Sequence

from flopcast.workloads.training.launch.generic import Obstacle, offloads_only_checkpoints
from flopcast.workloads.training.legality import Rule
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.workload import Workload


def obstacles(work: Workload) -> Iterator[Obstacle]:
    train, run, architecture = work.train, work.trainer, work.machine.cluster.chip.architecture
    if architecture.needs_xla:
        yield Obstacle("system.gpu", "its eager kernels do not run on TPUs or Trainium; use maxtext")
    if train.attention == "flash" and not architecture.has_flash_attention:
        yield Obstacle("train.attention", "FlashAttention-2 needs Ampere or later; use sdpa")
    if train.optimizer == "muon":
        yield Obstacle("train.optimizer", "it has no Muon; use adam, adafactor or sgd")
    if train.cuda_graphs and not train.compiled:
        yield Obstacle("train.cuda_graphs", "it has them only through torch.compile; set train.compiled too")
    if run is None:
        return
    for name, dtype in run.state_dtypes.items():
        in_bitsandbytes = name == "optimizer_dtype" and run.update_kernel == "bitsandbytes"
        if getattr(train, name) not in (None, dtype, *(("int8", "fp32") if in_bitsandbytes else ())):
            yield Obstacle(f"train.{name}", f"here it is {dtype}, as follows from the weights; leave it out")
    if run.types.autocast and run.trained_dtype == train.precision == "fp16":
        field = "train.lora_dtype" if train.lora_rank else "train.weight_dtype"
        yield Obstacle(field, "its loss scaler cannot unscale fp16 gradients; use fp32")
    elif run.types.autocast and run.copies_dtype == train.precision == "fp16":
        yield Obstacle("train.modules_to_save_dtype", "its loss scaler cannot unscale fp16 gradients; use fp32")


def split_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    yield offloads_only_checkpoints(plans)


def sharding_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    train = work.train
    shards_weights = plans.zero >= (3 if train.sharding_library == "deepspeed" else 1)
    yield Rule(
        shards_weights & (plans.replicas > 1) & (train.frozen_dtype in ("int8", "gptq-int4")),
        f"of quantised weights it shards only nf4, not {train.frozen_dtype}",
    )

"""From an RL job as written to its rollouts and its framework, with every default on the record."""

import math
from typing import Any

from msgspec import Struct, structs, to_builtins

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import divisors
from flopcast.hardware.cluster import Cluster, load_cluster
from flopcast.job.calibration import in_effect, load_calibration
from flopcast.job.schema import NO_CAP, Job, Rl, Train, model_parallel_gpus
from flopcast.models.model import Model
from flopcast.models.sources import load_model
from flopcast.software.frameworks import FRAMEWORKS, Backend, Framework
from flopcast.workloads.rl.responses import Responses, generated_of, given_tokens_of, responses_of

DAPO_OVERSAMPLING = 3.0  # verl's recipe generates for 1,536 prompts to keep 512
AWAKE_UTILIZATION = 0.3  # TRL's default for a colocated engine
NEWEST_VERL = "verl@0.9"  # a bare `verl` is the newest that was measured
PADDED_PROMPT = 512  # verl's default of data.max_prompt_length
GROUP_SIZE, UPDATE_SEQUENCES, STEPS = 8, 512, 1000
_ROLLOUTS_DECIDE = "lengths examples epochs packing padding pad_to_multiple_of group_by_length objective teacher"
# Fields of `train` that an RL job cannot have, and why.
_REFUSED = {
    **dict.fromkeys(_ROLLOUTS_DECIDE.split(), "the trainer packs the rollouts that `rl` describes; leave it out"),
    **dict.fromkeys(("tokens", "steps"), "an RL run is counted in whole steps; give rl.steps"),
    **dict.fromkeys(("images", "audio_s"), "RL is covered for text alone; count their tokens in rl.prompt_len"),
    **dict.fromkeys(("failures", "checkpoint_interval_s", "checkpoint_write_s"), "is not covered in RL; leave it out"),
    "batch_tokens": "rollouts differ in length; give train.global_batch, the sequences of one optimizer step",
    "precomputed_reference": "the reference scores new rollouts in every step; use rl.reference",
}


class Loop(Struct, frozen=True, kw_only=True, eq=False):
    """An RL job, resolved up to how it is arranged on the GPUs."""

    job: Job
    rl: Rl
    train: Train
    framework: Framework
    backend: Backend
    model: Model
    model_name: str
    cluster: Cluster
    responses: Responses
    is_mean_guessed: bool
    notes: Notes

    @property
    def given_tokens(self) -> int:
        """Of each sequence, those that the model does not generate."""
        return given_tokens_of(self.rl)

    @property
    def mean_tokens(self) -> int:
        return self.given_tokens + self.responses.mean

    @property
    def longest_tokens(self) -> int:
        return self.given_tokens + self.responses.longest

    @property
    def generated(self) -> int:
        """The rollouts of a step, with those that dynamic sampling drops before training."""
        return generated_of(self.rl)

    @property
    def updates(self) -> int:
        """Optimizer steps in one RL step."""
        return self.rl.rollouts // (self.train.global_batch or 1) * (self.rl.update_epochs or 1)

    @property
    def serves_adapters(self) -> bool:
        """The engine keeps the frozen weights and applies the adapters, which are all that a sync sends."""
        return bool(self.train.lora_rank) and not self.rl.merge_lora

    @property
    def lag(self) -> int:
        return self.rl.steps_off_policy or 0


def resolve(job: Job) -> Loop:
    assert job.model is not None and job.rl is not None and job.train is not None
    notes = Notes()
    _refuse_what_is_not_covered(job, job.rl)
    loaded = load_model(job.model, notes)
    model, calibration = loaded.build(), load_calibration(job.calibration)
    if not (model.generates and model.has_kv_cache) or model.has_target or "an encoder" in model.traits:
        raise InputError(f"model: RL needs a decoder-only model of text, which {loaded.name} is not; choose another.")
    with in_effect(calibration, notes):
        cluster, system = load_cluster(job.system, _gpus(job, job.rl, notes), notes)
        framework, software = FRAMEWORKS.resolve(notes.default("software", job.software, NEWEST_VERL))
    rl = _with_defaults(job, job.rl, framework, model, notes)
    responses, is_mean_guessed = responses_of(rl, job.train.seq_len, model, notes), rl.response_len is None
    lengths = {"response_len": responses.mean, "response_spread": responses.spread}
    rl = structs.replace(rl, **lengths, longest_response=responses.longest)
    seq_len, global_batch = _seq_len(job.train, rl, notes), _global_batch(job.train, rl.rollouts, cluster.gpus, notes)
    train = structs.replace(job.train, seq_len=seq_len, global_batch=global_batch)
    job = structs.replace(job, model=loaded.resolved, system=system, software=software, rl=rl, train=train)
    return Loop(
        job=structs.replace(job, calibration=to_builtins(calibration)),
        rl=rl,
        train=train,
        framework=framework,
        backend=getattr(framework.trainers, rl.trainer or ""),
        model=model,
        model_name=loaded.name,
        cluster=cluster,
        responses=responses,
        is_mean_guessed=is_mean_guessed,
        notes=notes,
    )


def _refuse_what_is_not_covered(job: Job, rl: Rl) -> None:
    for name, why in _REFUSED.items():
        if getattr(job.train, name) not in (None, False):
            raise InputError(f"train.{name}: {why}.")
    if job.research:
        raise InputError("research: an RL search tries only what its framework can launch; leave it out.")
    if job.plan.micro_batch and rl.micro_batch_tokens:
        raise InputError("plan.micro_batch: rl.micro_batch_tokens also sizes the micro-batches; give one of them.")
    for name in ("steps_off_policy", "generation_gpus"):
        if rl.colocated and getattr(rl, name):
            raise InputError(f"rl.{name}: needs separate GPUs for generation, but rl.colocated is true; change one.")


def _gpus(job: Job, rl: Rl, notes: Notes) -> int:
    plan, is_apart = job.plan, rl.colocated is False or rl.steps_off_policy or rl.generation_gpus
    training = plan.dp and plan.dp * model_parallel_gpus(plan)
    if job.system.gpus is None and (not training or (is_apart and not rl.generation_gpus)):
        raise InputError("system.gpus: missing; an RL job needs the number of GPUs (--gpus 32).")
    gpus = notes.default("system.gpus", job.system.gpus, (training or 0) + (rl.generation_gpus or 0))
    if is_apart and gpus <= (generating := rl.generation_gpus or 1):
        problem = f"{generating} for generation leave none of system.gpus {gpus} for the trainer"
        raise InputError(f"rl.generation_gpus: {problem}; add GPUs, or colocate them on-policy.")
    return gpus


def _with_defaults(job: Job, rl: Rl, framework: Framework, model: Model, notes: Notes) -> Rl:
    filled: dict[str, Any] = {}

    def fill(name: str, default: object, why: str = "") -> Any:
        return filled.setdefault(name, notes.default(f"rl.{name}", getattr(rl, name), default, why))

    plan, algorithm = job.plan, fill("algorithm", "grpo")
    is_ppo, is_dapo = algorithm == "ppo", algorithm == "dapo"
    splits_model = any((degree or 1) > 1 for degree in (plan.tp, plan.pp, plan.ep)) or plan.zero == 1
    suits_megatron = (model.has_experts or splits_model) and plan.zero != 3 and "megatron" not in framework.lacks
    trainer = fill("trainer", "megatron" if suits_megatron else "fsdp")
    for name, choice in (("algorithm", algorithm), ("trainer", trainer)):
        if choice in framework.lacks:
            raise InputError(f"rl.{name}: {framework.description} has no {choice}; use verl or nemo-rl for that.")
    fill("engine", "vllm")
    fill("steps", STEPS)
    fill("steps_off_policy", 0)
    fill("log_probs", True)
    fill("reference", not is_dapo, "DAPO has no KL term" if is_dapo else "for a KL term")
    oversampling = rl.oversampling or 1
    if is_dapo and "dynamic sampling" not in framework.lacks:
        oversampling = fill("oversampling", DAPO_OVERSAMPLING, "as in DAPO's recipe")
    fill("update_epochs", 1)
    fill("padded", False)
    if not fill("engine_sleeps", True):
        fill("gpu_memory_utilization", AWAKE_UTILIZATION, "as in TRL")
    fill("reward_time_s", round(rl.rollouts * oversampling * framework.reward_s, 6), "rewards by rule")
    if rl.rollouts % (group := fill("group_size", 1 if is_ppo else math.gcd(rl.rollouts, GROUP_SIZE))):
        problem = f"{rl.rollouts} is not a multiple of group_size {group}"
        raise InputError(f"rl.rollouts: {problem}; use {max(1, round(rl.rollouts / group)) * group}.")
    if is_ppo:
        fill("padded_critic", framework.pads_critic and trainer == "fsdp", f"as in {framework.description}")
    elif rl.padded_critic:
        notes.warn(f"rl.padded_critic has no effect: {algorithm.upper()} has no critic.")
    if job.train and job.train.lora_rank:
        fill("merge_lora", framework.merges_lora, f"as in {framework.description}")
    elif rl.merge_lora:
        notes.warn("rl.merge_lora has no effect: without train.lora_rank there are no adapters.")
    turns = fill("turns", 1)
    for name in ("tool_time_s", "tool_len"):
        if turns > 1:
            fill(name, 0)
        elif getattr(rl, name):
            notes.warn(f"rl.{name} has no effect: with one turn no tool is called; give rl.turns.")
    return structs.replace(rl, **filled)


def _seq_len(train: Train, rl: Rl, notes: Notes) -> int:
    """Without a cap it only matters to a padded critic, whose sequences all have this length."""
    if train.seq_len < NO_CAP:
        return train.seq_len
    if not (rl.padded_critic and rl.algorithm == "ppo"):
        return given_tokens_of(rl) + (rl.longest_response or 0)
    seq_len = max(PADDED_PROMPT, given_tokens_of(rl)) + (rl.longest_response or 0)
    return notes.default("train.seq_len", None, seq_len, "to which the critic pads")


def _global_batch(train: Train, rollouts: int, gpus: int, notes: Notes) -> int:
    """The default is the least from UPDATE_SEQUENCES on that divides as well among the GPUs as the rollouts do."""
    sizes = divisors(rollouts)
    usual = min(
        size for size in sizes if size >= min(rollouts, UPDATE_SEQUENCES) and size % math.gcd(rollouts, gpus) == 0
    )
    batch = notes.default("train.global_batch", train.global_batch, usual, "sequences in one optimizer step")
    if rollouts % batch:
        nearest = min(sizes, key=lambda size: abs(math.log(size / batch)))
        problem = f"{rollouts} = {rollouts // batch} x train.global_batch {batch} + {rollouts % batch} left over"
        way_out = f"use {max(1, round(rollouts / batch)) * batch} rollouts, or a global_batch of {nearest}"
        raise InputError(f"rl.rollouts: {problem}; {way_out}.")
    return batch

"""The training stacks: the files in profiles/, the release that a job gets, and the checks of a user's own."""

from msgspec import to_builtins
from msgspec.structs import replace

from flopcast.base.bundled import ROOT, Table, bundled, derived, merged
from flopcast.base.errors import InputError
from flopcast.job.schema import Plan, Train
from flopcast.job.validate import checked
from flopcast.software.library import library_name
from flopcast.software.loader import Profiles, Source
from flopcast.software.profile import Stack


def stack_names() -> tuple[str, ...]:
    return STACKS.names()


def load_stack(source: Source, train: Train | None = None, plan: Plan | None = None) -> Stack:
    return resolve_stack(source, train, plan)[0]


def resolve_stack(source: Source, train: Train | None = None, plan: Plan | None = None) -> tuple[Stack, str | Table]:
    """The stack, and a `software` field that gives it again without any file. The job may choose an overlay."""
    own = STACKS.own_facts({"base": source} if isinstance(source, str) else source)
    stack, field = STACKS.resolve(own)
    if not (chosen := _chosen_overlay(own, train, plan)):
        return _with_sharding_library(stack, train), field
    return STACKS.resolve(chosen if isinstance(field, str) else field | {"base": chosen})[0], field


def _with_sharding_library(stack: Stack, train: Train | None) -> Stack:
    if stack.trainer is None or train is None:
        return stack
    own = stack.trainer.sharding.get(train.sharding_library or stack.trainer.sharding_library)
    return checked(merged(to_builtins(stack), own), Stack, "software.trainer.sharding") if own else stack


def _chosen_overlay(own: Table, train: Train | None, plan: Plan | None) -> str | None:
    """By `launch.release`; or, for a bare name, by a value of `train` or `plan` that an overlay's `when` lists."""
    name, is_named, _ = (own.get("base") or "").partition("@")
    if len(STACKS.releases(name)) > 1 and (release := (own.get("launch") or {}).get("release")) is not None:
        return STACKS.at_release(name, str(release), "software.launch.release")
    for key, table in () if is_named else _tables().items():
        when = table.get("when", {}) if key.startswith(f"{name}@") else {}
        if any(getattr(train, field, getattr(plan, field, None)) in values for field, values in when.items()):
            return key
    return None


@derived
def _tables() -> Table:
    """A file is one stack's table, followed by its overlays."""
    tables = {}
    for name in sorted(path.stem for path in (ROOT / "software/profiles").glob("*.toml")):
        file = bundled(f"software/profiles/{name}.toml")
        tables[name] = {key: each for key, each in file.items() if "@" not in key}
        tables |= {key: each for key, each in file.items() if "@" in key}
    return tables


def _vetted(stack: Stack) -> Stack:
    if not {"weights", "gradients", "moments"} <= {each.part for each in stack.memory.state}:
        raise InputError("software.memory.state: lacks a part; list at least the weights, gradients and moments.")
    library = library_name(stack.kernels.library, "software.kernels.library")
    for name in ("zero", "schedules", "recompute", "tp_styles"):
        if not getattr(stack.launch, name):
            raise InputError(f"software.launch.{name}: is empty, so nothing could start; list at least one.")
    if max(stack.launch.zero) > 3:
        raise InputError(f"software.launch.zero: there is no stage {max(stack.launch.zero)}; list some of 0 to 3.")
    return replace(stack, kernels=replace(stack.kernels, library=library))


def _way_out(name: str) -> str:
    """The fine-tuning tools differ in their defaults, so none of them is simply another name for the Trainer."""
    if name.replace("-", "") in ("axolotl", "llamafactory", "trl", "swift", "msswift", "peft", "huggingface", "hf"):
        return "it runs the Trainer, so name transformers, or give the tool's own file to `flopcast search`"
    if name in ("unsloth", "torchtune"):
        kernels = "rms_norm,rope,swiglu,lora,chunked_cross_entropy"
        return f"the nearest is --software transformers --set train.fused_kernels={kernels}"
    return ""


STACKS = Profiles("stacks", "training stack", Stack, _tables, _vetted, way_out=_way_out)

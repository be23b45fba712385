"""A job in the making: what the file says, what the user adds, and what neither has said."""

from collections.abc import Mapping
from typing import Any

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.edit import with_fields
from flopcast.job.instances import in_whole_instances, naming_gpus
from flopcast.job.schema import Degree
from flopcast.job.validate import checked_value, plain_key
from flopcast.models.model import Model
from flopcast.models.sources import LoadedModel, load_model

SECTIONS = ("system", "train", "serve", "rl", "plan")
_WAYS_TO_GIVE = {
    "system.gpu": "--gpu h100",
    "system.gpus": "--gpus N",
    "model": "--model NAME",
    "model.vocab_size": "--set model.vocab_size=N, or --model NAME",
    "train.seq_len": "--seq-len N",
    "train.global_batch": "--global-batch N",
    "train.precision": "--precision bf16",
    "serve.input_len": "--input-len N, or a --trace",
    "serve.output_len": "--output-len N",
    "serve.draft_tokens": "--draft-tokens N",
    "serve.draft_acceptance": "--draft-acceptance SHARE",
    "serve.weights": "--weights NAME",
    "plan.micro_batch": "--micro-batch N",
    "plan.zero": "--zero N",
}
# What the file said of these no longer holds once the user changes the field that they follow from.
_FOLLOWERS = {
    "plan.tp": "dp shard_group expert_tp",
    "plan.cp": "dp shard_group",
    "plan.pp": "dp shard_group stage_layers recompute_layers",
    "plan.dp": "shard_group",
    "plan.zero": "shard_group",
    "plan.ep": "expert_tp",
    "plan.recompute": "recompute_layers",
    "plan.virtual_stages": "schedule",
}
_STAY = ("model", "system.gpu", "system.gpus", "software")
_STAND_INS = {"train.global_batch": "train.batch_tokens", "model": "model.base", "system.gpu": "system.gpu.base"}


class Draft:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.notes = Notes()
        self.environment = {name[4:]: str(value or "") for name, value in fields.items() if name.startswith("env.")}
        self.fields = dict(_dotted({name: value for name, value in fields.items() if not name.startswith("env.")}))
        # A null removes a setting of the file, but never the model or the GPUs that it states.
        self.fields = {name: value for name, value in self.fields.items() if value is not None or name not in _STAY}
        self.fields = naming_gpus(self.fields)
        # No schema turns a config's keys into numbers.
        counts = (name for name, value in self.fields.items() if name.startswith("model.") and _is_count(value))
        self.fields |= {name: int(self.fields[name]) for name in counts}
        self.job: dict[str, Any] = {"model": None, "system": {}, "software": None}
        self.model_keys: dict[str, Any] = {}  # the file's changes to its model's config, which hold for the user's too
        self.limits: dict[str, int] = {}  # what the tool cuts fields of the user's down to
        self.launcher: list[str] = []  # the words before the tool's own, such as a container's image
        self.prefill_flags: dict[str, Any] = {}  # of a second command, which starts a prefill pool
        self.path = ""  # of the file
        self.has_launcher = False  # which starts a process for each GPU
        self.missing: dict[str, str] = {}
        self.unsaid: list[str] = []  # fields that this file cannot say, whether or not the user has
        self.routine: list[str] = []  # the starts of a forecast's warnings that say nothing new of such a file
        self.gpus: int | None = self.given("system.gpus", Degree)

    def given(self, field: str, annotation: Any) -> Any:
        value = self.fields.get(field)
        return None if value is None else checked_value(value, annotation, field)

    def is_given(self, field: str) -> bool:
        return any(self.fields.get(name) is not None for name in (field, _STAND_INS.get(field, field)))

    @property
    def program(self) -> str:
        """The name of the script that the launcher starts."""
        return "".join(self.launcher[-1:]).rpartition("/")[2].lower()

    @property
    def has_lengths(self) -> bool:
        """As a file or a mean, or field by field."""
        return any(name.startswith("train.lengths") for name, value in self.fields.items() if value is not None)

    def put(self, section: str, **values: Any) -> None:
        self.job.setdefault(section, {}).update({name: value for name, value in values.items() if value is not None})

    def need(self, field: str, value: Any, why: str = "") -> None:
        """Put the value, or else ask for it."""
        section, _, name = field.partition(".")
        if value is not None:
            self.put(section, **{name: value})
            return
        self.unsaid.append(field)
        if not self.is_given(field):
            way = _WAYS_TO_GIVE.get(field, f"--set {field}=VALUE")
            self.missing[field] = f"{why}: {way}" if why else way

    def count_gpus(self, total: int | None, per_node: int | None = None) -> None:
        """As the file states them. The user's count wins."""
        if total and per_node and total > per_node:
            self.put("system", gpus_per_node=per_node)
        if self.gpus and total and self.gpus != total:
            self.notes.assume("plan.dp", "fills the GPUs given", f"the file has {total}")
        self.gpus = self.gpus or total

    def split(self, **degrees: int) -> int | None:
        """Put the model's degrees, and return the dp that fills the GPUs, if there is one."""
        if not self.gpus and (instance := self.given("system.instance", str)):
            replica_gpus = degrees["tp"] * degrees["pp"] * degrees["cp"]
            whole = in_whole_instances(instance, self.given("system.gpus_per_node", Degree), replica_gpus)
            self.gpus = self.notes.default("system.gpus", None, whole, "whole instances")
        self.need("system.gpus", self.gpus)
        dp, spare = divmod(self.gpus or 0, degrees["tp"] * degrees["pp"] * degrees["cp"])
        self.put("plan", dp=dp if dp and not spare else None, **degrees)
        return dp if dp and not spare else None

    def model(self) -> Model | None:
        return loaded.build(training=True) if (loaded := self.loaded_model()) else None

    def loaded_model(self) -> LoadedModel | None:
        """The model as it stands."""
        if "model" in self.missing:
            return None
        changes = {name: value for name, value in self.fields.items() if name.partition(".")[0] == "model"}
        if (model := with_fields({"model": self.job["model"]}, changes)["model"]) is None:
            return None
        return load_model(checked_value(model, str | dict[str, Any], "model"), Notes())

    def finished(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The job under these of the user's fields."""
        plan = dict(self.job.get("plan", {}))
        changed = [name for name in fields if str(fields[name]) != str(plan.get(name.removeprefix("plan.")))]
        stale = [piece for name in changed for piece in _FOLLOWERS.get(name, "").split()]
        if ("plan.pp" in changed and str(fields["plan.pp"]) == "1") or (
            "plan.schedule" in changed and fields["plan.schedule"] != "interleaved"
        ):
            stale += ["virtual_stages", "schedule"]
        if "serve" in self.job and "plan.tp" in changed and plan.get("ep", 1) > 1:
            stale.append("ep")
            plan["expert_tp"], stale = 1, [name for name in stale if name != "expert_tp"]
        job = {name: part for name, part in self.job.items() if name != "plan"}
        job["plan"] = {name: value for name, value in plan.items() if name not in stale}
        if "model" not in self.missing:
            fields = {**fields, **{f"model.{key}": value for key, value in self.model_keys.items()}, **fields}
        fields = {**fields, **{name: limit for name, limit in self.limits.items() if name in fields}}
        if per_node := self.job["system"].get("gpus_per_node"):  # the launcher's count holds on any instance
            fields = {"system.gpus_per_node": per_node, **fields}
        return {name: part for name, part in _without_nulls(with_fields(job, fields)).items() if part is not None}


def _is_count(value: Any) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 19


def _dotted(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    pairs = []
    for field, value in fields.items():
        name = plain_key(field) if plain_key(field.partition(".")[0]) in SECTIONS else field
        if name not in SECTIONS:
            pairs.append((name, value))
        elif isinstance(value, Mapping):
            pairs += [(f"{name}.{plain_key(key)}", inner) for key, inner in value.items()]
        else:
            raise InputError(f"{name}: is a section; set its fields, as in --set {name}.FIELD=VALUE.")
    return pairs


def _without_nulls(job: dict[str, Any]) -> dict[str, Any]:
    sections = {name: job[name] for name in SECTIONS if name in job}
    return job | {name: {k: v for k, v in part.items() if v is not None} for name, part in sections.items()}

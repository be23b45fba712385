"""The settings of a run under the Trainer, gathered from its command and from the files that name one another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flopcast.base.errors import quoted
from flopcast.interop.launch.commands import Launch, Reader, settings_path
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import built_in, finetuner_of, word_of
from flopcast.interop.launch.named_files import OutOfReachError, accelerate_keys, table_in
from flopcast.interop.launch.options import Words, as_switch, facts_of, flags_of, flattened, key_of
from flopcast.interop.launch.read.deepspeed import ZERO
from flopcast.interop.launch.shell.script import Script
from flopcast.interop.launch.shell.values import shown
from flopcast.interop.launch.trainers import refuse_unread_table
from flopcast.io.files import parse_mapping

_DEEPSPEED_FILES = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "deepspeed_config.deepspeed_config_file")
_STAGE_IN_NAME = re.compile(r"(?:zero|stage|(?<![a-z])z)[_-]?([0-3])(?!\d)")


@dataclass(frozen=True)
class SettingsFiles:
    script: Script
    read: Reader
    draft: Draft

    def of_launch(self, launch: Launch) -> tuple[str, dict[str, Any]]:
        """The format, and the command's flags on top of its files."""
        leading, flags = flags_of(launch.arguments)
        path, table = settings_path(launch.arguments), dict[str, Any]()
        if path:
            try:
                refuse_unread_table(table := self._table("the command", path))
            except OutOfReachError:
                if not launch.is_own_script:
                    raise
                self.draft.notes.warn(f"The settings in {quoted(shown(path))} are out of reach, and are not read.")
        flags = {name: words for name, words in flags.items() if words != [path]}
        flags |= {name: Words([value]) for name, _, value in (word.partition("=") for word in leading) if value}
        tool = launch.tool
        if launch.is_own_script:
            tool = finetuner_of([*map(str, table), *flags], is_table=bool(table)) or tool
            self.draft.notes.assume("the script", f"runs {facts_of(tool)['name']}", "by its settings")
        if tool == "swift" and "rlhf" in "".join(launch.launcher[-1:]):
            table = {"rlhf_type": "dpo"} | table
        launched = accelerate_keys(launch.launcher, lambda name: self._launchers_table(name))
        return f"{tool}-{'yaml' if path and table else 'flags'}", self.of_table(tool, launched | table | flags)

    def of_table(self, tool: str, table: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of Accelerate's, DeepSpeed's and FSDP's files come beside the tool's own, as in a file of theirs."""
        last = {key_of(str(name)): str(name) for name in table}  # a flag overrides the file's key
        values = {
            str(name): value for name, value in table.items() if value != "" and last[key_of(str(name))] == str(name)
        }
        for name, value in values.items():
            if isinstance(value, Words | str) and word_of(value).lstrip().startswith("{") and "template" not in name:
                values[name] = parse_mapping(shown(word_of(value)), name)
        named: dict[str, Any] = {}
        for name, value in list(values.items()):
            key = key_of(name)
            if (
                as_switch(value) in (None, False)
                or word_of(value) in ("None", "null")
                or (not isinstance(value, Mapping) and built_in(tool, {key: value}))
            ):
                continue
            if key == "accelerate_config":
                named |= self.of_table(tool, flattened(self._launchers_table(word_of(value))) | {key: None})
            elif key == "fsdp_config" and not isinstance(value, Mapping):
                values[name] = self._table(name, word_of(value))
            elif key in _DEEPSPEED_FILES:
                named |= self._deepspeed_keys(name, value, values)
                values[name] = True if isinstance(value, Mapping) else value
        return named | flattened(values)

    def _table(self, flag: str, path: str) -> dict[str, Any]:
        return table_in(flag, path, self.script, self.read)

    def _launchers_table(self, path: str) -> dict[str, Any]:
        try:
            return self._table("--config_file", path)
        except OutOfReachError:
            if not _STAGE_IN_NAME.search(path.rpartition("/")[2].lower()):
                raise
            return {"deepspeed_config_file": path}

    def _deepspeed_keys(self, name: str, value: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Without those that are "auto", which the Trainer fills."""
        stated = next((words for flag, words in values.items() if key_of(str(flag)) == "zero_stage"), None)
        if value in (True, Words()):  # the script builds its own JSON, and may take the stage as a flag
            return {} if key_of(name) != "deepspeed" else {f"{ZERO}stage": stated or "auto"}
        try:
            table = value if isinstance(value, Mapping) else self._table(name, word_of(value))
        except OutOfReachError:
            return self._by_name(word_of(value))
        keys = {
            key: each for key, each in flattened(table).items() if each != "auto" or key.endswith(("stage", "device"))
        }
        return {f"{ZERO}stage": 0} | keys

    def _by_name(self, path: str) -> dict[str, Any]:
        """The tools' own files, which most people use, say their stage and their offload in their names."""
        name = shown(path).rpartition("/")[2].lower()
        if not (stage := _STAGE_IN_NAME.search(name)):
            self.draft.notes.warn(f"{quoted(shown(path))} is out of reach, so any offload in it is not read.")
            return {f"{ZERO}stage": "auto"}
        offloads = "offload" in name and not re.search(r"(no|wo|without)[_-]?(cpu_?)?offload", name)
        parts = ["optimizer", "param"][: 2 if stage[1] == "3" else 1] if offloads else []
        taken = f"ZeRO stage {stage[1]} {'with' if offloads else 'without'} offload"
        self.draft.notes.warn(f"{quoted(shown(path))} is out of reach; by its name it is taken as {taken}.")
        return {f"{ZERO}stage": int(stage[1])} | {f"{ZERO}offload_{part}.device": "cpu" for part in parts}

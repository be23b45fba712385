"""Generates tower_weights.toml: for each multimodal type, the parameters of its towers as an expression.

A model is built once with sizes that record their arithmetic, and again for each switch. The expression is then held
against builds at other sizes. A key whose effect it misses may keep only its default.
"""

import dataclasses
import gc
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib import import_module
from random import Random
from typing import Any
from unittest.mock import patch

import transformers
from symbols import RecordingInt, Shapes, Terms, Whole, added, negated, symbol, terms_of, times, written
from writing import used_names, write

from flopcast.base.bundled import Table
from flopcast.models.importer.towers import MULTIMODAL_CLASSES, tower_weights, whole_model
from flopcast.models.tables.catalog import section, table_of, tables_in
from flopcast.models.tables.expressions import evaluate

_IDLE = re.compile(
    r".*(token_(id|index)s?|_id|dropout|drop_\w+|eps|theta|initializer.*|_std|rope.*|dtype|version|_name_or_path|_act"
    r"|activation\w*|use_cache|return_dict|is_encoder_decoder|output_(attentions|hidden_states)|chunk_size_feed_forward"
    r"|architectures|problem_type|id2label|label2id|tie_word_embeddings|gradient_checkpointing)"
)
_DEPTH = re.compile(r".*(layers?|depth|blocks)")
_TEXT_KEYS = re.compile(r"text\.(hidden_size|vocab_size|num_hidden_layers|intermediate_size|num_attention_heads)")
_OTHER = {"vision": "audio", "audio": "vision"}
FILE = "tower_weights"
_HEADER = """\
# The parameters of each multimodal type's towers, projectors included, in the format of types.toml. Generated from
# `transformers` by `python scripts/model_tables --towers`: do not edit it. towers.toml explains the names.
"""
_SIGLIP, _PIXTRAL = ({"vision_config": {"model_type": name}} for name in ("siglip_vision_model", "pixtral"))
# These need timm, or have default configs that do not build.
LEFT_OUT = {"fast_vlm", "gemma3n", "perception_lm", "cohere_compass", "granite4_vision"}
# The configs to start from, where the default one does not build or is not the only one that people use.
PROBES: dict[str, list[Table]] = {
    "aya_vision": [{"vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "vision_use_head": False}}],
    "chameleon": [{"vocabulary_map": {"<image>": 8711}}],
    "deepseek_ocr2": [{"text_config": {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}}],
    "emu3": [{"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}}],
    "hunyuan_vl": [{"text_config": {"head_dim": 128}}],
    "nemotron_h_omni": [{"audio_config": {"projection_hidden_size": 4096, "projection_bias": False}}],
    "llava": [{}, _SIGLIP, _PIXTRAL],
}


class Probe:
    """One type's config as a flat table. `vision.depth` is the key `depth` of its `vision_config`."""

    def __init__(self, model_type: str, changes: Table) -> None:
        self._kind = transformers.CONFIG_MAPPING[model_type]
        config = self._kind.from_dict(_copied({key: each for key, each in changes.items() if key != "audio_config"}))
        towers = {name: self._kind.sub_configs.get(f"{name}_config") for name in _OTHER}
        self.optional_towers = [name for name, kind in towers.items() if kind and not getattr(config, f"{name}_config")]
        config = self._kind.from_dict({f"{name}_config": {} for name in self.optional_towers} | _copied(changes))
        # A section of any type has a table for one type.
        is_open = (name for name, kind in towers.items() if kind is transformers.AutoConfig)
        self.types = {name: getattr(config, f"{name}_config").model_type for name in is_open}
        self._base, self.paths, self.values, self.defaults = config.to_dict(), {}, {}, {}
        self.aliases, self.optional, self._code = defaultdict(list), set(), set()
        self._collect(config, self._base, ())

    def _collect(self, config: Any, keys: Table, path: tuple[str, ...]) -> None:
        self._code.add(type(config).__module__)
        prefix = f"{path[-1].removesuffix('_config')}." if path else ""
        fields = {field.name: field for field in dataclasses.fields(config)}
        width_key = config.attribute_map.get("hidden_size") if prefix == "text." else None
        for key, value in keys.items():
            if key == width_key:  # the reader knows the language model's width by one name
                self.paths["text.hidden_size"], self.values["text.hidden_size"] = (*path, key), value
            elif isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
                self._collect(inner, value, (*path, key))
            elif _TEXT_KEYS.fullmatch(prefix + key) or not (prefix == "text." or _IDLE.fullmatch(key)):
                self.paths[prefix + key], self.values[prefix + key] = (*path, key), value
                self.aliases[prefix + key] = [alias for alias, name in config.attribute_map.items() if name == key]
                # A wrapper's own defaults for a section hold only where the whole section is missing.
                default = fields[key].default if key in fields else None
                self.defaults[prefix + key] = value if default in (None, dataclasses.MISSING) else default
                if key in fields and fields[key].default is None and "int" in str(fields[key].type):
                    self.optional.add(prefix + key)

    def counts(self, changes: Table) -> dict[str, tuple[int, Terms]]:
        """The parameters of each tower: their number, and its expression."""
        keys, lengths = _copied(self._base), {}
        for name, value in (self.values | changes).items():
            *parents, key = self.paths[name]
            section = keys
            for parent in parents:
                section = section[parent]
            section[key] = _recording(name, value)
            if isinstance(value, list | tuple):
                lengths[len(value)] = symbol(len(value), f"len({name})")

        def recording_range(*bounds: Any) -> range:
            if len(bounds) == 1 and isinstance(bounds[0], Whole):
                if bounds[0].terms == {("text.num_hidden_layers",): 1}:
                    return range(1)  # the language model is not counted here
                lengths[int(bounds[0])] = bounds[0]
            return range(*bounds)

        def recording_len(items: Any) -> int:
            return symbol(len(items), f"len({items.name})") if isinstance(items, _Named) else len(items)

        with ExitStack() as patches, Shapes() as shapes:
            for name in self._code:
                patches.enter_context(patch.dict(vars(sys.modules[name]), int=RecordingInt))
            config = self._kind.from_dict(keys)
            for name in self._code:
                with suppress(ModuleNotFoundError):
                    code = vars(import_module(name.replace(".configuration_", ".modeling_")))
                    patches.enter_context(patch.dict(code, int=RecordingInt, range=recording_range, len=recording_len))
            towers = tower_weights(whole_model(config))
        return {
            tower: (
                sum(weight.numel() for weight in weights.values()),
                _summed({name: terms_of(shapes.elements(weight)) for name, weight in weights.items()}, lengths),
            )
            for tower, weights in towers.items()
        }


class _Named(list):
    name: str


def _copied(keys: Any) -> Any:
    return {key: _copied(value) for key, value in keys.items()} if isinstance(keys, dict) else keys


def _recording(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and all(type(each) is int for each in value):
        items = _Named(symbol(each, f"{name}[{index}]") for index, each in enumerate(value))
        items.name = name
        return items
    return symbol(value, name) if type(value) in (int, float) else value


def _summed(weights: dict[str, Terms], lengths: dict[int, Whole]) -> Terms:
    """A list of equal modules counts as one, times whatever gave the list its length."""
    total, lists = {}, defaultdict(lambda: defaultdict(dict))
    for name, terms in weights.items():
        if found := re.fullmatch(r"(.*?)\.(\d+)\.(.*)", name):
            lists[found[1]][found[2]][found[3]] = terms
        else:
            total = added(total, terms)
    for items in lists.values():
        each = [_summed(item, lengths) for item in items.values()]
        usual = max(each, key=each.count)
        is_repeated = len(each) in lengths and (2 * each.count(usual) > len(each))
        total = added(total, *each, _beyond(len(each), usual, lengths) if is_repeated else {})
        odd = [item for item in each if item != usual]
        if is_repeated and len(odd) > 1 and len(odd) in lengths and odd.count(odd[0]) == len(odd):
            total = added(total, _beyond(len(odd), added(odd[0], negated(usual)), lengths))
    return total


def _beyond(count: int, each: Terms, lengths: dict[int, Whole]) -> Terms:
    """What turns a sum of `count` equal items into a product with the key that gave their number."""
    return times(each, added(terms_of(lengths[count]), {(): -count}))


def _switches(probe: Probe) -> Iterator[tuple[str, Any]]:
    for name, value in probe.values.items():
        if isinstance(value, bool):
            yield name, not value
        elif name in probe.optional and not isinstance(value, list | tuple):
            yield name, 48 if value is None else None


def _other_value(name: str, value: Any, random: Random) -> Any:
    if isinstance(value, bool) or name == "text.num_hidden_layers":
        return value
    if isinstance(value, int) and value >= 0:
        return value + random.randint(1, 5) if _DEPTH.fullmatch(name) else value * random.choice((2, 3)) or 8
    if isinstance(value, list | tuple) and re.search("index|layer|ids", name):
        return [*value, 1 + max(value)] if value and isinstance(value[0], int) else value
    return value * 1.5 if isinstance(value, float) and re.search("ratio|factor", name) else value


def _expressions(probe: Probe, start: Table) -> tuple[dict[str, str], Table]:
    """For each tower, and the switches that matter."""
    usual = probe.counts(start)
    sums = {tower: written(terms) for tower, (_, terms) in usual.items()}
    switched: Table = {}
    for name, other in _switches(probe):
        with suppress(Exception):  # `transformers` cannot build it so
            for tower, (_, terms) in probe.counts(start | {name: other}).items():
                if change := added(terms, negated(usual[tower][1])):
                    branches = (written(change), 0) if other else (0, written(change))
                    sums[tower] += f" + ({branches[0]} if {name} else {branches[1]})"
                    switched[name] = other
    return sums, switched


def _is_wrong(probe: Probe, sums: dict[str, str], changes: Table) -> bool | None:
    """None where `transformers` rejects the config."""
    values = {name: each or 0 for name, each in (probe.values | changes).items()}
    try:
        counts = probe.counts(changes)
    except Exception:
        return None
    return any(evaluate(sums[tower], values.get) != count for tower, (count, _) in counts.items())


def _culprits(changes: Table, is_wrong: Callable[[Table], bool | None], kept: Table) -> tuple[list[str], Table]:
    """The keys whose change the expression misses, by halving, and the changes that it follows."""
    if (verdict := is_wrong(kept | changes)) is False:
        return [], kept | changes
    if len(changes) == 1:
        return [*changes] if verdict else [], kept
    found, items = [], list(changes.items())
    for half in (items[: len(items) // 2], items[len(items) // 2 :]):
        more, kept = _culprits(dict(half), is_wrong, kept)
        found += more
    return found, kept


def tables_of(model_type: str, changes: Table) -> Iterator[tuple[str, Table]]:
    probe, random = Probe(model_type, changes), Random(0)
    # Distinct depths tell which key gave each list of layers its length. Where they mislead, the defaults serve.
    depths = [
        name for name, value in probe.values.items() if _DEPTH.fullmatch(name) and type(value) is int and value > 0
    ]
    for start in ({name: 7 + 2 * index for index, name in enumerate(depths) if not name.startswith("text.")}, {}):
        with suppress(Exception) if start else nullcontext():
            sums, switched = _expressions(probe, start)
            if not _is_wrong(probe, sums, {}):
                break
    else:
        raise LookupError("no expression fits its default config")
    others = {name: _other_value(name, value, random) for name, value in probe.values.items()}
    others = {name: each for name, each in others.items() if each != probe.values[name]} | switched
    fixed, _ = _culprits(others, partial(_is_wrong, probe, sums), {})
    for tower, expression in sums.items():
        other_type = changes.get(f"{tower}_config", {}).get("model_type")
        yield (
            f"{model_type}.{other_type or tower}",
            _table(probe, tower, expression, fixed, f"{model_type}.{other_type or tower}"),
        )


def _table(probe: Probe, tower: str, expression: str, fixed: list[str], name: str) -> Table:
    """In a table, the keys of the tower's own section are bare, and those beside the sections are `outer`."""
    short = {key: key.removeprefix(f"{tower}.") if "." in key else f"outer.{key}" for key in probe.values}
    table: Table = {"parameters": re.sub(r"[a-z_][\w.]*", lambda found: short.get(found[0], found[0]), expression)}
    table |= {"optional": True} if tower in probe.optional_towers else {}
    table |= {"section_type": probe.types[tower]} if tower in probe.types else {}
    table |= {f"only.{short[key]}": probe.values[key] or 0 for key in fixed if key.partition(".")[0] != _OTHER[tower]}
    needed = used_names(table | table_of(name, "towers")) | section(table, "only").keys()
    for key, value in probe.defaults.items():
        if short[key] in needed:
            if isinstance(value, bool) or (value and key not in probe.optional):
                table[f"defaults.{short[key]}"] = value
            if kind := _kind(probe.values[key]):
                table[f"kinds.{short[key]}"] = kind
            if probe.aliases[key]:
                table[f"aliases.{short[key]}"] = " ".join(probe.aliases[key])
    return table


def _kind(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        return "offsets" if min(value, default=0) < 0 else "per layer"
    return "number" if isinstance(value, float) else "count" if type(value) is int and value == 0 else None


def write_towers(model_types: list[str]) -> int:
    """Writes the file, and returns how many types failed."""
    tables = {name: table_of(name, FILE) for name in tables_in(FILE)} if model_types else {}
    failed = 0
    for model_type in model_types or sorted((MULTIMODAL_CLASSES.keys() & tables_in("types").keys()) - LEFT_OUT):
        gc.freeze()  # or else each collection walks all of torch and transformers
        for changes in PROBES.get(model_type, [{}]):
            try:
                tables |= dict(tables_of(model_type, changes))
            except Exception as error:
                failed += 1
                print(f"{model_type}: {' '.join(str(error).split())[:100]}", flush=True)
    write(tables, FILE, _HEADER)
    return failed

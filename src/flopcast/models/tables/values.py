"""The values of the names in a table's expressions: a config's keys, checked, with the type's defaults."""

from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta

from flopcast.base.bundled import Table
from flopcast.base.errors import quoted
from flopcast.job.schema import MAX_LAYERS
from flopcast.job.validate import checked_value
from flopcast.models.finishing import plain_activation
from flopcast.models.keys import Count, Keys, Layers, Ratio, Size
from flopcast.models.tables.catalog import dotted, section
from flopcast.models.tables.expressions import evaluate, names_in

_Index = Annotated[int, Meta(ge=-1, le=MAX_LAYERS)]
_KINDS: dict[str, Any] = {
    "size": Size | Literal["auto"],
    "count": Count,
    "optional": Count,  # a null switches it off, where otherwise a null counts as left out
    "index": _Index,
    "number": Ratio,
    "optional number": Ratio,
    "flag": bool,
    "activation": str,
    "indices": list[_Index],  # of layers
    "offsets": int | list[int],  # of layers, from either end
    "per layer": Count | list[Count],
    "labels": dict[Any, Any],
    "sides": Size | Annotated[list[Size], Meta(min_length=2, max_length=2)],
}
_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_OLD_LAYER_TYPES |= dict.fromkeys(
    ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), "indexed_attention"
)


class Values:
    """A key is read when an expression first needs it. One that is left out and has no default is 0."""

    def __init__(self, table: Table, keys: Keys) -> None:
        self._table, self._keys = table, keys
        self._known: dict[str, Any] = {}
        for name, covered in section(table, "only").items():
            keys.must_be(self.spellings(name), covered)
        for name in table.get("refused", ()):
            keys.must_be(name, None)
        for name, kind in section(table, "kinds").items():
            if isinstance(kind, list):
                self._choice(name, kind, None)

    @cached_property
    def layers(self) -> int:
        if self._table["layers"].isidentifier():
            self._keys.get(self.spellings(self._table["layers"]), Layers)
        if not 0 < (count := self.of(self._table["layers"])) <= MAX_LAYERS:
            raise self.refusal(self._table["layers"], f"gives {count:,} layers, where 1 to {MAX_LAYERS:,} are possible")
        return int(count)

    def of(self, expression: Any, i: int | None = None) -> Any:
        """`i` is a layer's index. A number or a flag in a table stands for itself."""
        if not isinstance(expression, str):
            return expression

        def value_of(name: str) -> Any:
            if name in ("i", "layers"):
                return i if name == "i" else self.layers
            if name not in self._known:
                self._known[name] = self._read(name)
            if f"{name}[i]" in expression:
                self._check_length(name, self._known[name])
            return self._known[name]

        try:
            return evaluate(expression, value_of)
        except (ArithmeticError, LookupError):
            raise self.refusal(expression, "cannot be worked out") from None

    def spellings(self, name: str) -> str:
        return f"{name} {self._table.get(f'aliases.{name}', '')}".rstrip()

    def refusal(self, expression: str, problem: str) -> Exception:
        name = min(names_in(expression) - {"i", "layers"}, key=expression.index, default="model_type")
        return self._keys.refusal(name, f"{expression} {problem}; add or correct those keys")

    def _read(self, name: str) -> Any:
        if named := self._table.get(f"let.{name}"):
            return self._derived(named, self._table.get(f"kinds.{name}"))
        default, derived = self._table.get(f"defaults.{name}"), self._table.get(f"derived.{name}")
        kind = self._table.get(f"kinds.{name}", "flag" if isinstance(default, bool) else "size")
        value: Any
        if name.startswith("per_layer_config."):
            value = self._overrides(name)
        elif name.startswith("block_configs."):
            value = self._in_blocks(name)
        elif isinstance(kind, list):
            value = self._choice(name, kind, default)
        elif kind.startswith("optional") and self._keys.is_null(self.spellings(name)):
            return 0
        else:
            value = self._keys.get(self.spellings(name), _KINDS[kind], default)
            if kind == "labels":  # too long to repeat in a result
                self._keys.used.pop(name, None)
        if derived and (value in (None, "auto") or (value == [] and kind != "indices")):
            value = self._derived(derived, kind)
            if not isinstance(value, list):
                self._keys.assume(name, value)
            return value
        if value in (None, "auto"):
            return 0
        return plain_activation(value) if kind == "activation" else value

    def _derived(self, expression: str, kind: Any) -> Any:
        if "i" not in names_in(expression) and not isinstance(kind, list) and kind != "indices":
            return self.of(expression)
        entries = [self.of(expression, i) or 0 for i in range(self.layers)]
        return [i for i, is_listed in enumerate(entries) if is_listed] if kind == "indices" else entries

    def _choice(self, name: str, choices: list[Any], default: Any) -> Any:
        """One of the choices, or one for each layer: in a list, or as the letters of a word."""
        value = self._keys.get(self.spellings(name), str | list[Any], default)
        if isinstance(value, list):
            value = [each if each in choices else _OLD_LAYER_TYPES.get(str(each), each) for each in value]
        is_word = isinstance(value, str) and any(len(str(each)) > 1 for each in choices)
        for entry in [value] if is_word else value or ():
            if entry not in choices:
                raise self._keys.refusal(name, f"{quoted(entry)} is not modelled; use {', '.join(map(str, choices))}")
        return value

    def _overrides(self, name: str) -> list[int] | None:
        """One key's value in each layer, or 0, where the config overrides keys layer by layer."""
        if (given := self._keys.get("per_layer_config", dict[str, dict[str, Count]])) is None:
            return None
        covered = [*section(self._table, "derived.per_layer_config"), *self._table.get("idle_overrides", ())]
        for layer, changes in given.items():
            if not layer.isdecimal() or changes.keys() - set(covered):
                raise self._keys.refusal(f"per_layer_config.{layer}", f"a layer may change only {', '.join(covered)}")
        by_index = {layer.lstrip("0") or "0": changes for layer, changes in given.items()}
        return [by_index.get(str(i), {}).get(name.partition(".")[2], 0) for i in range(self.layers)]

    def _in_blocks(self, name: str) -> list[Any]:
        """One key's value in each layer, or 0, where the config describes every layer's parts apart.

        The name joins the part and its key, as in `block_configs.attention_no_op`.
        """
        self._keys.require("block_configs")
        values = []
        for index, block in enumerate(self._keys.get("block_configs", list[dict[str, dict[str, Any]]])):
            given = {f"block_configs.{path.replace('.', '_')}": value for path, value in dotted(block) if value}
            if unknown := [path for path in given if f"kinds.{path}" not in self._table]:
                raise self._keys.refusal(min(unknown), f"changes layer {index} in a way that is not modelled")
            kind = _KINDS[self._table[f"kinds.{name}"]]
            values.append(checked_value(given[name], kind, f"model.{name}") if name in given else 0)
        return values

    def _check_length(self, name: str, entries: Any) -> None:
        """Some types list the layers for multi-token prediction too."""
        surplus = len(entries) - self.layers if isinstance(entries, list | str) else 0
        if surplus < 0 or (surplus and not self._table.get("longer_lists")):
            raise self._keys.refusal(name, f"has {len(entries)} entries for {self.layers} layers; give one per layer")

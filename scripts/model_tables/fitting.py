"""A language model's table, fitted to samples until it is right on a batch that it has not seen."""

from graphlib import TopologicalSorter
from itertools import compress, count, islice, pairwise
from typing import Any

from describing import finished_table, starting_table
from flattening import DEFAULTS, layer_fields, part_names, tower_fields
from probing import ABSENT
from sampling import Sample, Sampler
from synthesis import Evidence, Row
from writing import ABOUT_KEYS, used_names

from flopcast.base.bundled import Table
from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.models.keys import Keys
from flopcast.models.spec import Tower
from flopcast.models.tables.catalog import section
from flopcast.models.tables.expressions import names_in
from flopcast.models.tables.reader import plain_tower
from flopcast.models.tables.values import Values

BATCH = 14  # configs for the first fit, and for --check
UNSEEN, MOST_BATCHES = 42, 5  # a table must be right on so many new configs, within so many tries
CONFIGS_FOR_DEFAULTS = 30
LARGEST_CONSTANT = 8  # a larger size that never varies comes from a key that was missed


def fitted_table(sampler: Sampler, first_samples: list[Sample]) -> Table:
    samples, fitter = first_samples + sampler.random_samples("first", BATCH), _Fitter(sampler)
    unseen = [each for each in [sampler.imported({"model_type": sampler.model_type})] if each.tower]
    for batch in range(MOST_BATCHES):
        unseen += sampler.random_samples(f"batch {batch}", UNSEEN)
        try:
            table = fitter.table([each for each in samples if each.tower])
            check(table, samples + unseen)
        except LookupError as error:  # a rare branch may need more samples
            samples, unseen, problem = samples + unseen, [], error
        else:
            return table
    raise problem


def check(table: Table, samples: list[Sample]) -> None:
    """Raises LookupError where the table reads a config differently from the import."""
    for sample in samples:
        try:
            read = _flat(*plain_tower(table, _values(table, sample.config)))
        except InputError as error:
            if sample.tower:
                raise LookupError(f"only the table refuses: {error} {sample.config}") from None
            continue
        if sample.tower is None:
            raise LookupError(f"only the import refuses: {sample.problem} {sample.config}")
        pairs = zip(read, _flat(sample.tower, sample.passes), strict=False)
        if wrong := sorted({path for own, real in pairs for path, _ in own.items() ^ real.items()}):
            raise LookupError(f"wrong in {', '.join(wrong[:4])}: {sample.config}")


def _flat(tower: Tower, passes: tuple[int, ...]) -> list[Table]:
    """The tower's fields, and then each layer's."""
    layers = [layer_fields(layer) | {"parts": tuple(part_names(layer))} for layer in tower.layers]
    return [tower_fields(tower), *(layer | {"passes": each} for layer, each in zip(layers, passes, strict=True))]


def _values(table: Table, config: Table) -> Values:
    return Values(table, Keys({key.lower(): value for key, value in config.items()}, Notes()))


def _running_order(orders: set[tuple[str, ...]]) -> list[str]:
    sorter = TopologicalSorter[str]()
    for names in sorted(orders):
        sorter.add(names[0])
        for before, after in pairwise(names):
            sorter.add(after, before)
    return list(sorter.static_order())


class _Fitter:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._rules = sampler, sampler.rules
        self._start = starting_table(sampler.keys, sampler.rules)
        self._found: Table = {}  # in earlier rounds
        # What an expression may use. Of two names with the same values the first is chosen, so written ones lead.
        named = section(self._rules, "let") | section(self._rules, "derived")
        named = {name: each for name, each in named.items() if "." not in name}  # overrides are for written rules
        self._kinds = {name: "per layer" if "i" in names_in(each) else "size" for name, each in named.items()}
        self._kinds |= {name: kind for name, kind in section(self._rules, "kinds").items() if name in named}
        self._kinds |= {name: key.kind for name, key in sampler.keys.items() if key.kind and key.options != [ABSENT]}

    def table(self, samples: list[Sample]) -> Table:
        towers, layers, rows, layer_rows = [], [], [], []
        for number, sample in enumerate(samples):
            tower, *own_layers = _flat(sample.tower, sample.passes)
            towers.append(tower)
            layers += own_layers
            rows.append(self._row(number, self._sampler.completed(sample.config)))
            layer_rows += [rows[-1] | {"i": i} for i in range(len(own_layers))]
        table = {"parts": _running_order({layer.pop("parts") for layer in layers})}
        table |= self._fields(Evidence(rows, self._kinds, per_layer=False), towers)
        table |= self._fields(Evidence(layer_rows, self._kinds, per_layer=True), layers) | self._start
        while open_keys := sorted(used_names(table) & {*self._sampler.open_keys()} - {*section(table, "derived")}):
            table[f"derived.{open_keys[0]}"] = self._default_rule(open_keys[0], table)
        return finished_table(table, self._sampler.keys)

    def _fields(self, evidence: Evidence, observed: list[Table]) -> Table:
        fields: Table = {}
        for path in dict.fromkeys(path for each in observed for path in each):
            if path.endswith(".when"):  # a thing is absent wherever its parent exists without it
                parent = path.rsplit(".", 3 if ".extras." in path else 2)[0]
                defined = [path == f"{parent}.when" or each.get(f"{parent}.when", False) for each in observed]
                targets = [each.get(path, False) for each in observed]
            else:
                defined, targets = [path in each for each in observed], [each.get(path) for each in observed]
            if path not in DEFAULTS or set(compress(targets, defined)) != {DEFAULTS[path]}:
                fields[path] = self._found[path] = self._expression(path, evidence, targets, defined)
        for path in [path for path, each in fields.items() if path.endswith(".when") and each is True]:
            if len(section(fields, path.removesuffix(".when"))) > 1:  # its other fields say that it exists
                del fields[path]
        return fields

    def _expression(self, path: str, evidence: Evidence, targets: list[Any], defined: list[bool]) -> Any:
        known = self._rules.get(path, self._found.get(path))
        if known is not None and evidence.holds(known, targets, defined):
            return known
        found = None if path in self._rules else evidence.explain(targets, defined)
        if found is None or (isinstance(found, int) and found > LARGEST_CONSTANT):
            examples = list(dict.fromkeys(compress(targets, defined)))[:6]
            raise LookupError(f"no rule fits {path}, with values such as {examples}")
        return found

    def _row(self, number: int, config: Table) -> Row:
        values = _values(self._start, config)
        names = {*self._kinds, *used_names(self._start)}
        return {name: values.of(name) for name in names} | {"layers": values.layers, "config": number}

    def _default_rule(self, name: str, table: Table) -> str | None:
        """What `transformers` makes of a key that is left out. Only configs are built for this, so they can be deep."""
        drawn = (self._sampler.config(f"deep {number}", {name: ABSENT}, deep=True) for number in count())
        valid = filter(None, map(self._sampler.completed, islice(drawn, 6 * CONFIGS_FOR_DEFAULTS)))
        rows = [self._row(number, config) for number, config in enumerate(islice(valid, CONFIGS_FOR_DEFAULTS))]
        if not any(targets := [row[name] for row in rows]):
            return None
        if is_listed := any(isinstance(each, list) for each in targets):
            rows = [row | {"i": i} for row in rows for i in range(row["layers"])]
            is_indices = self._sampler.keys[name].kind == "indices"
            targets = [row["i"] in (row[name] or ()) if is_indices else row[name][row["i"]] for row in rows]
        about_keys = {path: each for path, each in table.items() if path.startswith(ABOUT_KEYS)}
        independent = {key: kind for key, kind in self._kinds.items() if name not in used_names(about_keys | {"": key})}
        if (rule := Evidence(rows, independent, per_layer=is_listed).explain(targets, [True] * len(rows))) is None:
            raise LookupError(f"no rule fits the default of {name}")
        return str(rule)

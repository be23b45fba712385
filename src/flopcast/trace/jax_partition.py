"""One device's part of a sharded jaxpr, with the collectives that XLA's partitioner would add."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from flopcast.base.notes import Notes
from flopcast.trace.calls import words
from flopcast.trace.jax_factors import FACTORS, SHIFTS, Axes, Spec, by_factor, common, degree, spec_of
from flopcast.trace.jax_graph import Block, Graph, Op, Value
from flopcast.trace.jax_rules import REDUCTIONS
from flopcast.trace.jax_shardings import propagate
from flopcast.trace.record import TracedAxis

_SUMS = ("add", "add_any")


class Shard(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclass(eq=False)
class Local:
    """A variable of one device's program."""

    value: Value
    spec: Spec
    partial: Axes = ()  # it is still to be summed over these
    copies: dict[Spec, "Local"] = field(default_factory=dict)  # its users share a reshard

    @property
    def aval(self) -> Any:
        if not self.spec:
            return self.value.aval
        sizes = zip(self.value.aval.shape, self.spec, strict=True)
        return Shard(tuple(-(-size // degree(axes)) for size, axes in sizes), self.value.aval.dtype)


class Equation(NamedTuple):
    """As much of JAX's own as the walk reads."""

    primitive: Any
    params: Mapping[str, Any]
    invars: list[Any]
    outvars: list[Local]
    within: tuple[Any, ...]
    whole: Any = None  # the equation on whole arrays


def partitioned(closed: Any, arguments: Sequence[Any], outputs: int, notes: Notes) -> Any:
    """The jaxpr itself, if nothing in it is sharded. What follows its own `outputs` are the arguments' gradients."""
    graph = Graph()
    given = [graph.value(var.aval) for var in closed.jaxpr.invars]
    for value, argument in zip(given, arguments, strict=False):
        graph.state(value, getattr(argument, "sharding", None))
    block = graph.block(closed, given)
    if not graph.meshes:
        return closed
    if seeds := given[len(arguments) :]:  # a gradient is sharded as its array is
        graph.aim(block, block.outputs[:outputs] + _inexact(given[: len(arguments)]))
        for result, seed in zip(_inexact(block.outputs[:outputs]), seeds, strict=True):
            graph.link(result, seed)
            graph.ops.insert(0, graph.ops.pop())  # so that it acts as soon as the result is split
    graph.find_factors()
    propagate(graph.ops)
    meshes = (" x ".join(f"{name} {size}" for name, size in mesh.items()) for mesh in graph.meshes)
    notes.assume("mesh", ", ".join(meshes), "counts are for one device")
    return Partitioner(block, notes).program()


def _inexact(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if jax.dtypes.issubdtype(value.aval.dtype, np.inexact)]


class Partitioner:
    def __init__(self, block: Block, notes: Notes) -> None:
        self._block, self._notes = block, notes
        self._locals = {value: Local(value, value.spec) for value in (*block.inputs, *block.constants)}
        self._equations: list[Equation] = []
        self._within: tuple[Any, ...] = ()
        uses = Counter([*(value for op in block.ops for value in op.inputs), *block.outputs])
        self._addends = {value for op in block.ops if op.name in _SUMS for value in op.inputs if uses[value] == 1}

    def program(self) -> Any:
        block = self._block
        for op in block.ops:
            self._within = op.within
            if op.eqn is None:
                self._hand_on(op)
            elif op.blocks:
                self._enter(op)
            else:
                self._compute(op)
        ends = [self._read(value, target.spec) for value, target in zip(block.outputs, block.targets, strict=True)]
        invars, constvars = ([self._locals[value] for value in values] for values in (block.inputs, block.constants))
        consts = list(block.constants.values())
        return SimpleNamespace(invars=invars, constvars=constvars, consts=consts, eqns=self._equations, outvars=ends)

    def _hand_on(self, op: Op) -> None:
        (source,), (target,) = op.inputs, op.outputs
        self._locals[target] = self._step("copy", self._read(source, target.spec), Local(target, target.spec))

    def _enter(self, op: Op) -> None:
        specs = [
            spec_of(by_factor(edge.outputs[0].spec, edge.dims[1]) | dict(edge.manual), edge.dims[0])
            for edge in op.edges
        ]
        params = dict(op.eqn.params)
        for key, blocks in op.blocks.items():
            programs = [Partitioner(block, self._notes).program() for block in blocks]
            params[key] = programs if key == "branches" else programs[0]
        inputs = [self._read(value, spec) for value, spec in zip(op.inputs, specs, strict=False)]
        self._run(op, params, inputs, specs[len(inputs) :])

    def _compute(self, op: Op) -> None:
        """GPUs and TPUs add partial sums before they reduce them."""
        terms = [self._locals.get(value) for value in op.inputs]
        layouts = {(term.spec, term.partial) if term else ((), ()) for term in terms}
        if op.name in _SUMS and len(layouts) == 1 and (layout := layouts.pop())[1]:
            self._run(op, op.eqn.params, terms, [layout[0]], layout[1])
            return
        if op.name not in FACTORS and any(any(value.spec) for value in op.inputs):
            self._notes.assume(op.name, "runs whole on every device", "it cannot be split outside a shard_map")
        split, kept = _split(op), op.kept
        specs = [spec_of(split, dims) for dims in op.dims]
        inputs = [self._read(value, spec) for value, spec in zip(op.inputs, specs, strict=False)]
        partial = tuple(axis for factor, axes in split.items() if factor not in kept for axis in axes)
        if op.name in SHIFTS:
            self._shift(op, inputs, specs[len(inputs) :])
        self._run(op, op.eqn.params, inputs, specs[len(inputs) :], partial)

    def _run(self, op: Op, params: Mapping[str, Any], inputs: list[Any], specs: list[Spec], partial: Axes = ()) -> None:
        results = [Local(value, spec, partial) for value, spec in zip(op.outputs, specs, strict=True)]
        self._equations.append(Equation(op.eqn.primitive, params, inputs, results, op.within, op.eqn))
        for value, result in zip(op.outputs, results, strict=True):
            self._locals[value] = result if value in self._addends else self._resharded(result, value.spec)

    def _shift(self, op: Op, inputs: list[Any], specs: list[Spec]) -> None:
        """Where a split dimension gets shorter or longer, the elements that change devices are sent to them."""
        if op.inputs[0].is_constant:
            return
        for value, spec in zip(op.outputs, specs, strict=True):
            shard = Local(value, spec).aval
            for dim, axes in enumerate(spec):
                moved = min(shard.shape[dim], abs(value.aval.shape[dim] - op.inputs[0].aval.shape[dim]))
                if axes and moved:
                    self._notes.assume(
                        "a slice or a join across shards", "sends each element once", "XLA may send more"
                    )
                    piece = Value(Shard((*shard.shape[:dim], moved, *shard.shape[dim + 1 :]), shard.dtype), ())
                    self._step("ppermute", self._step("copy", inputs[0], Local(piece, ())), Local(piece, ()), axes)

    def _read(self, value: Value, spec: Spec) -> Any:
        if value.literal is not None:
            return value.literal
        self._locals[value] = local = self._resharded(self._locals[value], value.spec)
        return self._resharded(local, spec)

    def _resharded(self, local: Local, spec: Spec) -> Local:
        if local.spec == spec and not local.partial:
            return local
        if spec not in local.copies:
            made = local
            steps = [("copy", (), spec)] if local.value.is_constant else _reshard(local.spec, local.partial, spec)
            for name, axes, reached in steps:
                made = self._step(name, made, Local(local.value, reached), axes)
            local.copies[spec] = made
        return local.copies[spec]

    def _step(self, name: str, source: Any, result: Local, axes: Axes = ()) -> Local:
        params = {"mesh_axes": _merged(axes)}
        self._equations.append(Equation(SimpleNamespace(name=name), params, [source], [result], self._within))
        return result


def _split(op: Op) -> dict[Hashable, Axes]:
    """The axes along which an op's work is split.

    A sum that all its operands split alike stays split, and the results decide the rest. But a reduction follows its
    operand, and a gather or a scatter follows its indices or its table, whichever takes less memory.
    """
    given, kept = len(op.inputs), op.kept
    arrays = [by_factor(value.spec, dims) for value, dims in op.arrays]
    operands = [own for own, value in zip(arrays, op.inputs, strict=False) if not value.is_constant]
    agreed: dict[Hashable, Axes] = {}
    for own in operands:
        agreed |= {factor: common(axes, agreed.get(factor, axes)) for factor, axes in own.items() if factor not in kept}
    results = arrays[given:]
    if op.name in words(REDUCTIONS):
        return _taken([*operands, *results])
    if op.name == "gather":
        choices = [[*results, *operands], [*operands, *results]]
    elif op.name.startswith("scatter"):
        choices = [[agreed, *results], [*results, agreed]]
    else:
        return _taken([agreed, *results])

    def elements(split: Mapping[Hashable, Axes]) -> int:
        """Of the table, the indices and the slices."""
        return sum(prod(Local(value, spec_of(split, dims)).aval.shape) for value, dims in op.arrays[:3])

    return min(map(_taken, choices), key=elements)


def _taken(offers: Iterable[Mapping[Hashable, Axes]]) -> dict[Hashable, Axes]:
    """Each axis goes to the first factor that asks for it."""
    split: dict[Hashable, Axes] = {}
    for offer in offers:
        for factor, axes in offer.items():
            if axes[: len(own := split.get(factor, ()))] == own:
                used = {axis for taken in split.values() for axis in taken}
                split[factor] = own + common(axes[len(own) :], tuple(x for x in axes[len(own) :] if x not in used))
    return split


def _reshard(source: Spec, partial: Axes, target: Spec) -> list[tuple[str, Axes, Spec]]:
    """Each step's primitive, its mesh axes, and the sharding after it. What shrinks the array comes first."""
    now, goal = ({axis: dim for dim, axes in enumerate(spec) for axis in axes} for spec in (source, target))
    settled = {axis for pair in zip(source, target, strict=True) for axis in common(*pair)}
    unsettled = tuple(axis for axis in now if axis not in settled)
    steps = []

    def step(name: str, axes: Iterable[TracedAxis]) -> None:
        if axes := tuple(axes):
            for axis in axes:
                now[axis] = goal.get(axis, -1)
            steps.append((name, axes, tuple(tuple(x for x in now if now[x] == dim) for dim in range(len(source)))))

    is_finer = all(degree(new) % degree(old) == 0 for old, new in zip(source, target, strict=True))
    if is_finer and unsettled and not partial:  # each new shard is part of an old one, on another device
        return [("copy", (), target), ("ppermute", tuple({*unsettled, *goal} - settled), target)]
    step("copy", (axis for axis in goal if axis not in now and axis not in partial))
    step("reduce_scatter", (axis for axis in partial if axis in goal))
    step("psum", (axis for axis in partial if axis not in goal))
    step("all_to_all", (axis for axis in unsettled if goal.get(axis, now[axis]) != now[axis]))
    step("all_gather", (axis for axis in unsettled if axis not in goal))
    return [*steps, ("copy", (), target)]


def _merged(axes: Axes) -> Axes:
    """The primes of each mesh axis, as one again."""
    found: dict[str, TracedAxis] = {}
    for axis in sorted(axes, key=lambda axis: -axis.stride):
        size = found[axis.name].size if axis.name in found else 1
        found[axis.name] = TracedAxis(axis.name, size * axis.size, axis.stride)
    return tuple(found.values())

"""A jaxpr as a graph of values, with the shardings that the program states for them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax
from jax.sharding import PartitionSpec

from flopcast.trace import rules
from flopcast.trace.jax_factors import FACTORS, Axes, Dims, Part, Spec, aligned, degree, stacked
from flopcast.trace.jax_rules import NESTED
from flopcast.trace.record import TracedAxis

_WITH_BODIES = ("scan", "while", "cond", "shard_map")


@dataclass(eq=False)
class Value:
    aval: Any
    spec: Spec
    closed: frozenset[int] = frozenset()  # the dimensions whose sharding is stated
    is_constant: bool = False  # every user may make it anew, split as it likes
    literal: Any = None


@dataclass(eq=False)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    dims: list[Dims]  # of the inputs, and then the outputs
    eqn: Any = None  # None if it only hands a value on
    within: tuple[Any, ...] = ()  # the equations of the calls that it was inlined from, and its own
    blocks: dict[str, list["Block"]] = field(default_factory=dict)  # by the parameter that held each
    edges: list["Op"] = field(default_factory=list)  # from each input and output to its value in the blocks
    manual: Mapping[Hashable, Axes] = field(default_factory=dict)  # the factors that a shard_map splits
    barred: Axes = ()  # all the axes of that shard_map

    @property
    def arrays(self) -> list[tuple[Value, Dims]]:
        return list(zip(self.inputs + self.outputs, self.dims, strict=True))

    @property
    def kept(self) -> set[Hashable]:
        """The factors that are not summed over."""
        return {factor for dims in self.dims[len(self.inputs) :] for dim in dims for factor in dim}


@dataclass(eq=False)
class Block:
    """A program, or the body of a loop, a branch or a shard_map, with every call in it inlined."""

    inputs: list[Value]
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    targets: list[Value] = field(default_factory=list)  # the outputs must end up sharded as these are
    constants: dict[Value, Any] = field(default_factory=dict)


def axes_of(mesh: Any, names: Any) -> Axes:
    """`names` are one entry of a PartitionSpec."""
    sizes, found = dict(mesh.shape), []
    if not isinstance(names, tuple):
        names = (names,) if names in sizes else ()
    for name in names:
        rest, stride, prime = sizes[name], prod(list(sizes.values())[list(sizes).index(name) + 1 :]), 2
        while rest > 1:
            if rest % prime:
                prime += 1
            else:
                rest //= prime
                found.append(TracedAxis(str(name), prime, stride * rest))
    return tuple(found)


class Graph:
    """Reads a jaxpr into blocks. `meshes` stays empty if nothing in it is sharded."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.meshes: list[dict[str, int]] = []

    def value(self, aval: Any) -> Value:
        """On a mesh of explicit axes, the type has the sharding."""
        made = Value(aval, ((),) * len(getattr(aval, "shape", ())))
        sharding = getattr(aval, "sharding", None)
        if sharding is not None and sharding.mesh.explicit_axes:
            self.state(made, sharding)
            made.closed = frozenset() if sharding.mesh.auto_axes else made.closed
        return made

    def state(self, value: Value, sharding: Any) -> None:
        if not hasattr(sharding, "spec"):
            return
        if (sizes := dict(sharding.mesh.shape)) not in self.meshes:
            self.meshes.append(sizes)
        entries = [*getattr(sharding.spec, "partitions", sharding.spec), *[None] * len(value.spec)][: len(value.spec)]
        value.spec = tuple(axes_of(sharding.mesh, names) for names in entries)
        value.closed = frozenset(dim for dim, names in enumerate(entries) if names is not PartitionSpec.UNCONSTRAINED)

    def link(self, source: Value, target: Value, dims: list[Dims] | None = None) -> Op:
        self.ops.append(Op("copy", [source], [target], dims or aligned([_shape(source), _shape(target)])))
        return self.ops[-1]

    def block(self, closed: Any, inputs: Sequence[Value] = ()) -> Block:
        """`inputs` are its last ones, where it shares those with another block."""
        variables = getattr(closed, "jaxpr", closed).invars
        block = Block([*(self.value(var.aval) for var in variables[: len(variables) - len(inputs)]), *inputs])
        block.outputs = block.targets = self._inline(closed, block.inputs, block, ())
        return block

    def aim(self, block: Block, targets: list[Value]) -> None:
        block.targets = targets
        for output, target in zip(block.outputs, targets, strict=True):
            if output is not target:
                self.link(output, target)

    def find_factors(self) -> None:
        """A primitive without a rule cannot be split."""
        for op in (op for op in self.ops if op.eqn):
            shapes = [_shape(value) for value in op.inputs + op.outputs]
            rule = FACTORS.get(op.name)
            op.dims = rule(shapes, op.eqn.params) if rule else [((),) * len(shape) for shape in shapes]

    def _passed(self, source: Value, target: Value, block: Block, within: tuple[Any, ...]) -> Value:
        """`target` is the same array, perhaps sharded otherwise."""
        block.ops.append(self.link(source, target))
        block.ops[-1].within = within
        return target

    def _inline(self, closed: Any, arguments: list[Value], block: Block, within: tuple[Any, ...]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            env[var] = self.value(var.aval)
            self.state(env[var], getattr(constant, "sharding", None))
            env[var].is_constant, block.constants[env[var]] = not env[var].closed, constant

        def read(var: Any) -> Value:
            return (
                Value(var.aval, ((),) * var.aval.ndim, is_constant=True, literal=var)
                if hasattr(var, "val")
                else env[var]
            )

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)), block, (*within, eqn))
            env |= dict(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, inputs: list[Value], block: Block, within: tuple[Any, ...]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params

        if name in ("sharding_constraint", "device_put"):
            return self._constrained(inputs, params.get("devices", [params.get("sharding")]), block, within)
        if name == "optimization_barrier" or params.get("differentiated"):  # so a recomputation gathers again
            inputs = [self._passed(value, self.value(value.aval), block, within) for value in inputs]
        if name == "optimization_barrier":
            return inputs
        if name in NESTED and name not in rules.RULES:
            inputs = self._constrained(inputs, params.get("in_shardings"), block, within)
            results = self._inline(params[NESTED[name]], inputs, block, within)
            # The outermost jit reshards its results once they are made.
            return self._constrained(results, params.get("out_shardings"), block, within, binds=len(within) > 1)
        op = Op(name, inputs, [self.value(var.aval) for var in eqn.outvars], [], eqn, within)
        block.ops.append(op)
        if name in _WITH_BODIES and name not in rules.RULES:
            self._enter(op)
            return op.outputs
        for result in op.outputs:
            result.is_constant = name in FACTORS and all(x.is_constant for x in inputs) and name != "dot_general"
        self.ops.append(op)
        return op.outputs

    def _constrained(
        self, values: list[Value], shardings: Any, block: Block, within: tuple[Any, ...], *, binds: bool = True
    ) -> list[Value]:
        """A constraint on every dimension also binds what it is applied to, unless another already does."""
        results = list(values)
        for index, sharding in enumerate(shardings or ()):
            if hasattr(sharding, "spec"):
                value = values[index]
                self.state(made := self.value(value.aval), sharding)
                if binds and not value.closed and len(made.closed) == len(made.spec):
                    value.spec, value.closed = made.spec, made.closed
                results[index] = self._passed(value, made, block, within)
        return results

    def _enter(self, op: Op) -> None:
        params = op.eqn.params
        if op.name == "while":
            body = self.block(params["body_jaxpr"])
            carried = body.inputs[params["body_nconsts"] :]
            test = self.block(params["cond_jaxpr"], carried)
            op.blocks = {"cond_jaxpr": [test], "body_jaxpr": [body]}
            given, bodies = test.inputs[: params["cond_nconsts"]] + body.inputs, [body]
        elif op.name == "cond":
            body = self.block(params["branches"][0])
            bodies = [body, *(self.block(branch, body.inputs) for branch in params["branches"][1:])]
            op.blocks, given, carried = {"branches": bodies}, [self.value(op.inputs[0].aval), *body.inputs], []
        else:
            body = self.block(params["jaxpr"])
            op.blocks, given, bodies = {"jaxpr": [body]}, body.inputs, [body]
            carried = given[params.get("num_consts", 0) :][: params.get("num_carry", 0)]
        results = carried + [self.value(value.aval) for value in body.outputs[len(carried) :]]
        for body in bodies:
            self.aim(body, results)
        pairs = list(zip(op.inputs + op.outputs, given + results, strict=True))
        if op.name == "shard_map":
            specs = (*params["in_specs"], *params["out_specs"])
            op.edges = [self._mapped(*pair, spec, params) for pair, spec in zip(pairs, specs, strict=True)]
        else:
            op.edges = [self.link(outer, inner, _sliced(_shape(outer), _shape(inner))) for outer, inner in pairs]

    def _mapped(self, outer: Value, inner: Value, spec: Any, params: Mapping[str, Any]) -> Op:
        """A shard_map's own axes come first in each dimension. Any others are still the compiler's."""
        mesh = params["mesh"]
        self.state(stated := self.value(outer.aval), jax.NamedSharding(mesh, spec))
        manual: dict[Hashable, Axes] = {Part(dim, degree(axes)): axes for dim, axes in enumerate(stated.spec)}
        dims = tuple((part, dim) for dim, part in enumerate(manual))
        edge = self.link(outer, inner, [dims, *aligned([_shape(inner)])])
        names = params.get("newly_manual_axes", params.get("manual_axes", mesh.axis_names))
        edge.manual, edge.barred = manual, axes_of(mesh, tuple(names))
        return edge


def _sliced(outer: tuple[int, ...], inner: tuple[int, ...]) -> list[Dims]:
    """A scan's body sees one slice of a stacked array."""
    return aligned([outer, inner]) if outer == inner else [stacked(inner), *aligned([inner])]


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(getattr(value.aval, "shape", ()))

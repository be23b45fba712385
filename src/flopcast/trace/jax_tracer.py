"""From a JAX function and its arguments to a recording."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from msgspec.structs import replace

from flopcast.errors import InputError
from flopcast.notes import Notes
from flopcast.trace import calls
from flopcast.trace.jax_values import operand
from flopcast.trace.jax_walk import Place, Walk
from flopcast.trace.known import Known
from flopcast.trace.record import Array, Buffer, Call, Operand, Product, Recording

_DEPENDS_ON_DATA = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def on_mesh(fn: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`mesh` may be a dict of axis sizes."""
    if any(each is None for each in (mesh, in_specs, out_specs)):
        raise InputError("mesh: mesh, in_specs and out_specs make the function a shard_map; give all three, or none.")
    if isinstance(mesh, Mapping):
        mesh = jax.sharding.AbstractMesh(tuple(mesh.values()), tuple(mesh))
    mapped: Callable[..., Any] = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return mapped


def record_jax(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    name: str,
    backward: bool,
    weights: Sequence[int] | None,
    trips: int | Mapping[str, int] | None,
    pins: tuple[bool, bool],
    print_jaxpr: bool,
) -> Recording:
    """Leaves that are no arrays, such as a count of heads, stay as they are."""
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    arrays = {index: each for index, each in enumerate(leaves) if hasattr(each, "shape") and hasattr(each, "dtype")}

    def flat(*values: Any) -> list[Any]:
        given = dict(zip(arrays, values, strict=True))
        positional, named = jax.tree.unflatten(tree, [given.get(index, each) for index, each in enumerate(leaves)])
        return list(jax.tree.leaves(fn(*positional, **named)))

    notes = Notes()
    closed, outputs = _program(flat, list(arrays.values()), backward)
    if print_jaxpr:
        print(closed)
    inputs = [
        operand(var.aval, "input", _given(each))
        for var, each in zip(closed.jaxpr.invars, arrays.values(), strict=False)
    ]
    seeds = [operand(var.aval) for var in closed.jaxpr.invars[len(inputs) :]]
    walk = Walk(trips, pins, notes)
    results = [_whole(each, walk.calls) for each in walk.run(closed, inputs + seeds, Place())]
    owners = [position for position, each in enumerate(args) for _ in jax.tree.leaves(each)]
    positions = [owners[index] if index < len(owners) else -1 for index in arrays]
    _mark_weights(inputs, positions, args, weights, walk.calls, notes)
    if "shard_map" not in str(closed) and any(_is_split(each) for each in arrays.values()):
        notes.warn("Shardings outside a shard_map are not followed: the whole program is counted on one device.")
    return Recording(
        name,
        "jax",
        tuple(walk.calls),
        tuple(inputs),
        tuple(results[:outputs]),
        tuple(results[outputs:]),
        *(tuple(dict.fromkeys(each)) for each in (walk.unpriced, notes.assumed, notes.warnings)),
    )


def _program(flat: Callable[..., list[Any]], arrays: list[Any], backward: bool) -> tuple[Any, int]:
    """The jaxpr without dead code, and how many of its outputs are the function's own."""
    try:
        closed = jax.make_jaxpr(flat)(*arrays)
        outputs = len(closed.out_avals)
        if backward:
            seeds = [_abstract(each) for each in closed.out_avals if _is_inexact(each)]
            if not seeds or not any(map(_is_inexact, arrays)):
                raise InputError("backward: the function has no floating-point argument or result; leave it out.")
            closed = jax.make_jaxpr(partial(_both_passes, flat))(arrays, seeds)
    except _DEPENDS_ON_DATA as error:
        raise _depends_on_data(error) from None
    except (TypeError, ValueError) as error:
        if "Shapes must be 1D sequences of concrete values" in str(error):
            raise _depends_on_data(error) from None
        if "Reverse-mode differentiation does not work for lax.while_loop" in str(error):
            raise InputError(
                "backward: JAX cannot differentiate a while loop; use lax.scan, or leave it out."
            ) from None
        raise
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    return closed.replace(jaxpr=jaxpr), outputs


def _both_passes(flat: Callable[..., list[Any]], arrays: list[Any], seeds: list[Any]) -> tuple[Any, Any]:
    def of_inexact(*values: Any) -> tuple[list[Any], list[Any]]:
        rest = iter(values)
        results = flat(*(next(rest) if _is_inexact(each) else each for each in arrays))
        return [each for each in results if _is_inexact(jax.typeof(each))], results

    _, pull_back, results = jax.vjp(of_inexact, *filter(_is_inexact, arrays), has_aux=True)
    return results, pull_back(seeds)


def _abstract(aval: Any) -> Any:
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)


def _is_inexact(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, np.inexact))


def _is_split(array: Any) -> bool:
    return any(getattr(getattr(array, "sharding", None), "spec", ()))


def _given(array: Any) -> Known | None:
    return Known(lambda: array, is_data=True) if isinstance(array, np.ndarray | jax.Array) else None


def _whole(result: Operand, recorded: list[Call]) -> Operand:
    """A result that only views an argument or a constant must still be written."""
    if result.array.buffer.role == "activation" or not result.shape:
        return result
    made = replace(result, array=Array(Buffer(result.size_bytes)))
    read = replace(result, size_bytes=min(result.size_bytes, result.array.buffer.size_bytes))
    recorded.append(replace(calls.Site("copy", (read,), (made,)).call("kernel"), in_place=True))
    return made


def _mark_weights(
    inputs: list[Operand],
    positions: list[int],
    args: Sequence[Any],
    weights: Sequence[int] | None,
    recorded: list[Call],
    notes: Notes,
) -> None:
    """Unless the user says, a first argument that is a tree holds them. Failing that, their use tells."""
    if weights is None and len(args) > 1 and not hasattr(args[0], "shape") and 0 in positions:
        weights = notes.default("weights", None, [0], "the first argument is a tree")
    if weights is not None:
        chosen = {each.origin for each, position in zip(inputs, positions, strict=True) if position in weights}
    else:
        forward = [call for call in recorded if call.phase == "forward"]
        unbatched = (call for call in forward if isinstance(call.work, Product))
        chosen = {call.inputs[1].origin for call in unbatched if call.work.batch == 1 or call.work.form != "plain"}  # type: ignore[union-attr]
        chosen |= {call.inputs[0].origin for call in forward if call.name == "gather"}
        chosen |= {each.origin for each in inputs if len(each.shape) == 1 and "float" in each.dtype}
        notes.assume("weights", "the right operands of products, tables and vectors", "weights= names the arguments")
    for each in inputs:
        each.origin.role = "weight" if each.origin in chosen else "input"


def _depends_on_data(error: Exception) -> InputError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, each in enumerate(frames) if "/jax/" not in each.filename.replace("\\", "/")]
    line = frames[own[-1]]
    inner = (each.name for each in frames[own[-1] + 1 :] if not each.name.startswith("reraise"))
    op = next(inner, "")
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        op, way = "indexing by a boolean mask", "use jnp.where(mask, x, 0), or jnp.nonzero(mask, size=N)"
    elif op.startswith("__") or op in ("", "item"):
        op = "bool()" if isinstance(error, jax.errors.TracerBoolConversionError) else "the Python value"
        op, way = f"{op} of an array", "use lax.cond, lax.scan or jnp.where, or pass a Python number"
    else:
        way = "give it a fixed size (size=N, or a Python number), or keep the shape and mask with jnp.where"
    return InputError(f"{op} at {line.filename}:{line.lineno} needs the data, which a trace does not have; {way}.")

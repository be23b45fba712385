"""The dispatch mode that sees every operator, runs it on meta tensors, and records its call."""

import traceback
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.trace import calls, rules
from flopcast.trace.calls import Site
from flopcast.trace.known import Known
from flopcast.trace.record import Call, Operand, Phase
from flopcast.trace.refusals import NotCoveredError, needs_data
from flopcast.trace.torch_collectives import COLLECTIVE_NAMESPACES, collective_calls
from flopcast.trace.torch_fused import FUSED
from flopcast.trace.torch_meta import MetaKernels
from flopcast.trace.torch_rules import ALLOCATIONS, RULES
from flopcast.trace.torch_tensors import Tensors, mapped, tensors_in

_NEED_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_WAYS_ROUND = {
    "_local_scalar_dense": (
        "item() or bool() of a tensor",
        "use torch.where or a Python number, or pass integer inputs and masks as real tensors",
    ),
    "index": ("indexing by a boolean mask", "keep the shape with torch.where or masked_fill, or index by integers"),
    "repeat_interleave": ("repeat_interleave", "give it output_size"),
    "nonzero": ("nonzero", "keep the shape with torch.where(mask, x, 0), or use nonzero_static or topk"),
}
_FIXED_SHAPE = "keep a fixed shape with torch.where, a mask or topk"


def _is_strict(call: Call, in_recurrent_layer: bool) -> bool:
    """By default cuDNN may use TF32, and cuBLAS may not."""
    of_gemms = torch.backends.cudnn.rnn if in_recurrent_layer else torch.backends.cuda.matmul
    backend = torch.backends.cudnn.conv if call.filter else of_gemms
    return call.is_matmul and backend.fp32_precision != "tf32"


class Scopes:
    """The modules that are running. A backward op gets the scope in which its autograd node was made."""

    def __init__(self) -> None:
        self.stack = [""]
        self._in_backward = [False]  # whether the backward pass called each, to recompute
        self._numbers, self._scopes = [0], [""]

    def enter(self, scope: str) -> None:
        self.stack.append(scope)
        self._in_backward.append(torch._C._current_autograd_node() is not None)
        self._changed()

    def leave(self) -> None:
        self.stack.pop()
        self._in_backward.pop()
        self._changed()

    def _changed(self) -> None:
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._scopes.append(self.stack[-1])

    def now(self) -> tuple[str, Phase]:
        if (node := torch._C._current_autograd_node()) is None:
            return self.stack[-1], "forward"
        if self._in_backward[-1]:
            return self.stack[-1], "recompute"
        scope = self._scopes[bisect_right(self._numbers, node._sequence_nr()) - 1]
        return scope, "recompute" if torch.is_grad_enabled() else "backward"


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True  # so that they can be refused by name

    def __init__(self, tensors: Tensors, notes: Notes) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.unpriced: list[str] = []
        self.in_foreach = False  # an optimizer is stepping that would update many tensors in each kernel
        self.recurrent_scopes: set[str] = set()
        self.scopes, self.tensors, self.notes = Scopes(), tensors, notes
        self._loops: tuple[tuple[int, float], ...] = ()
        self._meta = MetaKernels()
        self._names: dict[Any, str] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise NotCoveredError(f"The operator {op.name()} is not covered; write it as a Python loop.")
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out placements
            return op(*args, **kwargs)
        if any(hasattr(dtype, "__tensor_flatten__") for dtype in types):  # it will come back as ops on plain tensors
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op not in self._names:
            self._names[op] = rules.name_of(op)
        name = self._names[op]
        if name not in rules.RULES and not name.endswith("__"):  # an in-place op has the rule of its plain form
            name = name.removesuffix("_")
        if not self._has_rule(op, name) and (parts := self._in_parts(op, args, kwargs)) is not NotImplemented:
            return parts
        args, kwargs = mapped(self._as_meta, args), {key: mapped(self._as_meta, arg) for key, arg in kwargs.items()}
        if name == "index":
            args = args[0], [part for index in args[1] for part in self._as_integers(index)]
        given = tensors_in((args, kwargs))
        operands = {id(argument): self.tensors.operand(argument) for argument in given}
        inputs = tuple(operands[id(argument)] for argument in given)
        try:
            result = self._meta.run(op, args, kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (RuntimeError, NotImplementedError) as error:
            return self._from_values(op, name, args, kwargs, inputs, error)
        arguments = (schema := _schema(op)).by_name(args, kwargs)
        changed = tensors_in([arguments[name] for name in schema.written])
        if op.namespace == "c10d":  # its schemas do not say that it writes its first argument
            changed = tensors_in(args[0])
        new = [tensor for tensor in tensors_in(result) if not self.tensors.has(tensor)]
        made = [] if schema.reshapes_in_place else changed + new
        for call in made:
            self.tensors.write(call)
        if name not in ALLOCATIONS:
            self.tensors.derive(op, args, kwargs, inputs, tensors_in(result))
        if made and name not in ALLOCATIONS:
            site = Site(name, inputs, tuple(map(self.tensors.operand, made)))
            named = {key: mapped(lambda tensor: operands[id(tensor)], argument) for key, argument in arguments.items()}
            self.add(*self._calls(op, site, named))
        return result

    def kernel(self, name: str, inputs: tuple[Any, ...], result: Any, flops: float | None) -> None:
        """Record a call that is no operator. Without FLOPs it does no work."""
        site = self.site(name, inputs, [result])
        self.add(site.call("hold") if flops is None else site.call("kernel", flops))

    def site(self, name: str, inputs: Sequence[Any], results: Sequence[Any]) -> Site:
        """The results get new contents."""
        operands = tuple(map(self.tensors.operand, inputs))
        for result in results:
            self.tensors.write(result)
        return Site(name, operands, tuple(map(self.tensors.operand, results)))

    @contextmanager
    def aside(self) -> Iterator[list[Call]]:
        """Gives the calls that are made meanwhile, which are not recorded."""
        recorded, self.calls = self.calls, []
        try:
            yield self.calls
        finally:
            self.calls = recorded

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """For hooks, which may run outside any autograd node."""
        with self.aside() as made:
            yield
        self.calls += (replace(call, phase="backward") for call in made)

    @contextmanager
    def repeating(self, trips: int) -> Iterator[None]:
        self._loops = ((len(self.calls), float(trips)),)
        try:
            yield
        finally:
            self._loops = ()

    def add(self, *made: Call) -> None:
        scope, phase = self.scopes.now()
        place = {"scope": scope, "phase": phase, "loops": self._loops, "in_foreach": self.in_foreach}
        self.calls += (
            replace(call, strict_fp32=_is_strict(call, scope in self.recurrent_scopes), **place) for call in made
        )

    def value_of(self, tensor: Any, what: str) -> Any:
        """For Python to read."""
        known = self.tensors.operand(tensor).known
        if known is None or not known.may_steer:
            raise _needs_data(what, "keep it a tensor, or pass a Python number")
        self._note_steering([known])
        return known.value(self.tensors.values)

    def _note_steering(self, knowns: Sequence[Known]) -> None:
        guesses = sorted({guess for known in knowns for guess in known.guesses})
        for guess in guesses or [("shapes and branches", "those of the given integers and masks")]:
            self.notes.assume(*guess)

    def _has_rule(self, op: Any, name: str) -> bool:
        is_listed = name in rules.RULES or name in RULES or name in ALLOCATIONS or name == "_unsafe_view"
        return bool(_schema(op).is_tagged or is_listed or op.is_view or op.namespace in COLLECTIVE_NAMESPACES)

    def _in_parts(self, op: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch can write most of its operators in terms of simpler ones."""
        with self:
            if self._names[op] in FUSED:  # under inference mode
                return FUSED[self._names[op]](*args, **kwargs)
            if op in decomposition_table and op.namespace == "aten":
                return decomposition_table[op](*args, **kwargs)
            return op.decompose(*args, **kwargs)

    def _as_integers(self, index: Any) -> Sequence[Any]:
        """The indices that a known boolean mask stands for."""
        known = self.tensors.operand(index).known if index is not None and index.dtype == torch.bool else None
        if known is None or not known.may_steer:
            return [index]
        self._note_steering([known])
        found = self.tensors.evaluated(torch.ops.aten.nonzero.default, (index,), {}, (known,))
        return [self._run(torch.ops.aten.select.int, (found, 1, axis), {}) for axis in range(index.dim())]

    def _as_meta(self, tensor: Any) -> Any:
        if type(tensor) is torch.Tensor and tensor.is_meta:
            return tensor
        return self.tensors.stand_in(tensor, "weight" if isinstance(tensor, torch.nn.Parameter) else "constant")

    def _calls(self, op: Any, site: Site, arguments: dict[str, Any]) -> list[Call]:
        if site.name in rules.RULES:
            return rules.by_rule(site)
        if site.name in RULES:
            made = RULES[site.name](site, arguments)
            return made if isinstance(made, list) else [made]
        if op.namespace in COLLECTIVE_NAMESPACES and (sent := collective_calls(site, arguments)):
            if "recv" in site.name:
                self.notes.assume("recv", "takes no time", "a message is counted where it is sent")
            return sent
        if torch.Tag.pointwise in op.tags:
            return [calls.pointwise(site)]
        self.unpriced.append(site.name)
        return [site.call("kernel")]

    def _from_values(
        self, op: Any, name: str, args: Any, kwargs: Any, inputs: tuple[Operand, ...], error: Exception
    ) -> Any:
        """An op that meta tensors cannot run may still have inputs whose values are known."""
        has_mask = any(operand.dtype in ("bool", "uint8") for operand in inputs[1:])
        if not any(tag in op.tags for tag in _NEED_DATA) or (name == "index" and not has_mask):
            if not isinstance(error, NotImplementedError) and "no fake impl" not in str(error):
                raise error
            way_out = "give it a rule with torch.library.register_fake"
            raise NotCoveredError(f"Nothing gives the shapes of {name} on meta tensors; {way_out}.") from None
        knowns = tuple(operand.known for operand in inputs if operand.known and operand.known.may_steer)
        if len(knowns) < len(inputs):
            raise _needs_data(*_WAYS_ROUND.get(name, (name, _FIXED_SHAPE))) from None
        self._note_steering(knowns)
        return self.tensors.evaluated(op, args, kwargs, knowns)


class Schema(NamedTuple):
    """What is asked of an operator at every call. Reading it from PyTorch is slow."""

    defaults: dict[str, Any]  # of every argument, in order
    written: list[str]
    is_tagged: bool  # as something that needs no rule of its own
    reshapes_in_place: bool

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | dict(kwargs)


@cache
def _schema(op: Any) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        {argument.name: argument.default_value for argument in arguments},
        [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write],
        any(tag in op.tags for tag in (torch.Tag.pointwise, torch.Tag.inplace_view, *_NEED_DATA)),
        torch.Tag.inplace_view in op.tags,
    )


def _needs_data(what: str, way_round: str) -> InputError:
    return needs_data(what, traceback.extract_stack(), way_round)

"""The cost of a JAX function or a PyTorch module, from a trace that neither runs its kernels nor holds its weights."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Any

from msgspec import Meta, structs, to_builtins

from flopcast.base.errors import InputError, quoted
from flopcast.base.extras import optional
from flopcast.job.validate import checked, checked_value
from flopcast.trace.attention import with_attention
from flopcast.trace.counts import TraceCounts, peak_bytes
from flopcast.trace.fuse import fuse
from flopcast.trace.network import network_of
from flopcast.trace.record import Call, Recording
from flopcast.trace.rules import Shape, register_rule
from flopcast.workloads.traced.forecast import Options, predict_trace
from flopcast.workloads.traced.result import TracePrediction

__all__ = ["Trace", "register_rule", "trace_jax", "trace_torch"]
Trips = Annotated[int, Meta(ge=0, le=10**12)]


@dataclass(frozen=True, eq=False)
class Trace(TraceCounts):
    """The counts of a program, for one device. Traces can be added, and scaled by a number."""

    @property
    def forward(self) -> "Trace":
        """That pass alone. The peak stays that of the whole."""
        return self._changed(lambda calls: (call for call in calls if call.phase == "forward"))

    @property
    def backward(self) -> "Trace":
        """That pass alone, with what it recomputes. The peak stays that of the whole."""
        return self._changed(lambda calls: (call for call in calls if call.phase != "forward"))

    def predict(self, gpu: str | Mapping[str, Any] = "h100-sxm", **options: Any) -> TracePrediction:
        """The time on this GPU or TPU, eager and compiled, with tables by scope and by op.

        `compiled=False` makes the tables and `time_s` those of eager mode. `recipe` is a number format for the linear
        layers, except in scopes that contain a word of `keep`. `depth` shortens scopes. `system` holds the network's
        fields as in a job; `software`, `sustained` and `calibration` are as in a kernel job.
        """
        system = checked_value(options.pop("system", None), dict[str, Any] | None, "system") or {}
        named = {} if system.get("instance") and gpu == "h100-sxm" else {"gpu": gpu}
        return predict_trace(self, checked({**options, "system": named | system}, Options, ""))

    def as_model(self) -> dict[str, Any]:
        """Its blocks as plain data, which is what a job keeps when the trace is its `model`."""
        if self.recording is None:
            raise InputError("model: a sum, a multiple or one pass of a trace is no model; give the whole trace.")
        plain: dict[str, Any] = to_builtins(network_of(self.recording))
        return plain

    def __add__(self, other: "Trace") -> "Trace":
        if not isinstance(other, Trace):
            return NotImplemented
        return Trace(
            self.name if self.name == other.name else f"{self.name} + {other.name}",
            max(self.peak_memory_bytes, other.peak_memory_bytes),
            max(self.fused_peak_memory_bytes, other.fused_peak_memory_bytes),
            self.outputs + other.outputs,
            list(dict.fromkeys(self.unpriced + other.unpriced)),
            list(dict.fromkeys(self.assumed + other.assumed)),
            list(dict.fromkeys(self.warnings + other.warnings)),
            self.library,
            self.calls + other.calls,
            self.fused_calls + other.fused_calls,
            None,
        )

    def __mul__(self, times: float) -> "Trace":
        if not isinstance(times, Real):
            return NotImplemented
        if not 0 <= times < math.inf:
            raise InputError(f"A trace cannot run {times} times; multiply it by a finite number, 0 or more.")
        loop = (-1, float(times))
        return self._changed(lambda calls: (structs.replace(call, loops=(loop, *call.loops)) for call in calls))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        names = ("matmul_flops", "flops", "hbm_bytes", "unfused_hbm_bytes", "peak_memory_bytes")
        counts = ", ".join(f"{name}={getattr(self, name):.4g}" for name in names)
        return f"Trace({self.name!r}, {counts}, link_bytes={self.link_bytes}, unpriced={self.unpriced})"

    def _changed(self, change: Callable[[Sequence[Call]], Any]) -> "Trace":
        calls, fused = (tuple(change(calls)) for calls in (self.calls, self.fused_calls))
        return replace(self, calls=calls, fused_calls=fused, recording=None)


def trace_jax(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = False,
    weights: Sequence[int] | None = None,
    while_trips: int | Mapping[str, int] | None = None,
    mesh: Any = None,
    in_specs: Any = None,
    out_specs: Any = None,
    pin_lhs_in_vmem: bool = False,
    pin_rhs_in_vmem: bool = False,
    print_jaxpr: bool = False,
    **kwargs: Any,
) -> Trace:
    """Count `fn(*args, **kwargs)`. Arguments are arrays or `jax.ShapeDtypeStruct`s, in any tree.

    `backward` adds the gradients of every floating-point argument. `weights` are the positions of the arguments that
    hold weights. `while_trips` is how often while loops run: one number, or one for each named scope. `mesh` is the
    one that bare `PartitionSpec`s refer to; with `in_specs` and `out_specs`, `fn` is the body of a `shard_map`. The
    pins keep the left operand and the result, or the right operand, of every matmul on chip. `print_jaxpr` prints
    the program that is counted.
    """
    optional("jax")
    from flopcast.trace.jax_tracer import on_mesh, record_jax

    name = _name(fn, "fn")
    if isinstance(while_trips, Mapping):
        while_trips = {key: checked_value(trips, Trips, f"while_trips.{key}") for key, trips in while_trips.items()}
    else:
        while_trips = checked_value(while_trips, Trips | None, "while_trips")
    if weights is not None:
        position = Annotated[int, Meta(ge=0, le=max(0, len(args) - 1))]
        weights = checked_value([weights] if isinstance(weights, int) else weights, list[position], "weights")
    options = {"trips": while_trips, "pins": (pin_lhs_in_vmem, pin_rhs_in_vmem), "print_jaxpr": print_jaxpr}
    with on_mesh(fn, mesh, in_specs, out_specs) as fn:
        return _trace_of(record_jax(fn, args, kwargs, name=name, backward=backward, weights=weights, **options))  # type: ignore[arg-type]


def trace_torch(module: Any, *args: Any, backward: bool = False, autocast: Any = None, **kwargs: Any) -> Trace:
    """Count `module(*args, **kwargs)`, for a module or a function. Tensors may be real, fake or on the meta device.

    `backward` adds the gradients of everything that requires one. `autocast` is "bf16" or "fp16".
    """
    optional("torch")
    from flopcast.trace.torch_tracer import record_torch

    name = _name(module, "module")
    return _trace_of(record_torch(module, args, kwargs, name=name, backward=backward, autocast=autocast))


def _name(program: Any, what: str) -> str:
    if not callable(program):
        raise InputError(f"{what}: expected something to call, not {quoted(program)}.")
    program = getattr(program, "func", program) if type(program).__name__ == "partial" else program
    return str(getattr(program, "__name__", type(program).__name__))


def _trace_of(recording: Recording) -> Trace:
    if names := ", ".join(op for op in recording.unpriced if op != "while"):
        problem = f"No rule prices {names}: only the traffic is counted, and no FLOPs. Add one with register_rule."
        recording = structs.replace(recording, warnings=(*recording.warnings, problem))
    for problem in recording.warnings:
        warnings.warn(problem, stacklevel=3)
    fused = tuple(fuse(with_attention(recording.calls, recording.results), recording.results))
    return Trace(
        name=recording.name,
        peak_memory_bytes=peak_bytes(recording.calls, recording.inputs, recording.results),
        fused_peak_memory_bytes=peak_bytes(fused, recording.inputs, recording.results),
        outputs=[Shape(out.shape, out.dtype, out.elements, out.size_bytes) for out in recording.outputs],
        unpriced=list(recording.unpriced),
        assumed=list(recording.assumed),
        warnings=list(recording.warnings),
        library="xla" if recording.framework == "jax" else "torch",
        calls=recording.calls,
        fused_calls=fused,
        recording=recording,
    )

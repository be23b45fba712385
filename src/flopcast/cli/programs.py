"""From `FILE.py:NAME` and shapes as typed to a trace."""

import contextlib
import inspect
import re
import sys
import traceback
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from flopcast.base.errors import InputError, quoted, unknown
from flopcast.base.extras import optional
from flopcast.io.files import existing_path, note_input
from flopcast.job.validate import checked_value
from flopcast.trace.refusals import cause_of
from flopcast.workloads.traced.trace import Trace, trace_jax, trace_torch

Traced = tuple[Trace, str]  # with the type that shapes without one were given
MOST_ELEMENTS = 2**48
_MODULE = "flopcast_traced_file"
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), "float32"),
    **dict.fromkeys(("int64", "i64", "long", "int"), "int64"),
    **dict.fromkeys(("int32", "i32"), "int32"),
    **dict.fromkeys(("int8", "i8"), "int8"),
    "fp8": "float8_e4m3fn",
    "uint8": "uint8",
    "bool": "bool",
}
_FRAMEWORKS = {"torch": "torch", "transformers": "torch", "jax": "jax", "flax": "jax", "equinox": "jax"}
# By a part of the error that a file raises when it looks for hardware.
_WAYS_ROUND = {
    "umber of devices": "Make the mesh a jax.sharding.AbstractMesh, which needs no devices.",
    "env:// rendezvous": 'Use init_process_group("fake", rank=0, world_size=N), which needs no other process.',
    "CUDA": 'Give a device mesh the type "cpu", and leave out calls to torch.cuda; a trace needs no GPU.',
}
_TARGET = re.compile(r"(.+?):([^\W\d]\w*)((?:\.\w+)*\(.*\))?", re.DOTALL)
_BRACKETED = re.compile(r"(\w*)[\[(](.*)[\])]")  # bf16[8,4096], as JAX prints it


class Argument(NamedTuple):
    keyword: str
    shape: tuple[int, ...]
    dtype: str | None


def traced(target: str, shapes: Sequence[str], flags: Mapping[str, Any]) -> Trace:
    if not (named := _TARGET.fullmatch(target)):
        raise InputError(f"trace: {quoted(target)} is not FILE.py:NAME; write one like model.py:Net.")
    file, name, call = named.groups()
    if (path := existing_path(file)) is None or not path.is_file():
        raise InputError(f"trace: there is no file {quoted(file)}; check the path.")
    arguments, dtype = list(map(_argument, shapes)), flags["dtype"] and _dtype(flags["dtype"], "--dtype")
    note_input(path)
    with _running(path):
        source = path.read_bytes()
        frameworks = {flags["framework"]} if flags["framework"] else _imported(source)
        with _on_meta() if "torch" in frameworks else contextlib.nullcontext():
            program, given = _program(_loaded(path, source), name, call)
        if any(cls.__module__.startswith("torch.nn") for cls in type(program).__mro__):
            frameworks = {"torch"}
        if len(frameworks) != 1:
            raise InputError(f"{file}: its imports do not tell whether {name} is JAX or PyTorch; add --framework.")
        if not arguments and not given:
            raise InputError(f"trace: {name} needs a shape for each argument; add some like 8x4k:bf16 or 8x4k:int64.")
        trace, usual = (_torch if "torch" in frameworks else _jax)(program, given, arguments, dtype, flags)
    if not dtype and any(argument.dtype is None for argument in arguments):
        trace.assumed.append(f"dtype: {usual}")
    return replace(trace, name=name)


def _on_meta() -> contextlib.AbstractContextManager[None]:
    optional("torch")
    from flopcast.trace.torch_as_gpu import building

    return building()


def _argument(text: str) -> Argument:
    keyword, _, rest = text.strip().rpartition("=")
    bracketed = _BRACKETED.fullmatch(rest)
    dtype, extents = bracketed.groups() if bracketed else rest.partition(":")[::-2]
    field, elements, shape = f"shape {quoted(text)}", 1, []
    for extent in re.split(r"[x,]", extents.strip(" ,")) if extents.strip() else ():
        shape.append(checked_value(extent.strip(), Annotated[int, Meta(ge=1, le=2**31)], field))
        if (elements := elements * shape[-1]) > MOST_ELEMENTS:
            raise InputError(f"{field}: has more than {MOST_ELEMENTS:,} elements; give a smaller one.")
    return Argument(keyword, tuple(shape), _dtype(dtype, field) if dtype else None)


def _dtype(name: str, field: str) -> str:
    if name.lower() not in _DTYPES:
        raise unknown(field, "type", name, ("bf16", "fp16", "fp32", "fp8", "int64", "int32", "int8", "uint8", "bool"))
    return _DTYPES[name.lower()]


def _imported(source: bytes) -> set[str]:
    packages = re.findall(r"\b(?:import|from)\s+(\w+)", source.decode(errors="replace"))
    return {_FRAMEWORKS[package] for package in packages if package in _FRAMEWORKS}


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """The user's prints go to standard error, and their errors become one line."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=re.escape(__name__))  # the result repeats them
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "jax"):
            optional(error.name)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        way_round = next(
            (way for sign, way in _WAYS_ROUND.items() if sign in str(error)), "Check the code, and the shapes."
        )
        where = f"{path}:{lines[-1]}" if lines else path
        raise InputError(f"{where}: {cause_of(error)}. {way_round}") from None
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
        sys.modules.pop(_MODULE, None)


def _loaded(path: Path, source: bytes) -> dict[str, Any]:
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    exec(compile(source, str(path), "exec"), vars(module))
    return vars(module)


def _program(names: dict[str, Any], name: str, call: str | None) -> tuple[Any, list[Any]]:
    """What to trace, and any arguments that the file gives for it. `call` is Python, as "(Config())" or ".load()"."""
    if not callable(program := names.get(name)):
        own = [key for key, value in names.items() if callable(value) and getattr(value, "__module__", "") == _MODULE]
        raise unknown("trace", "function or module", name, own or [key for key in names if key[0] != "_"] or ["none"])
    if call:
        program = eval(name + call, names)
    elif inspect.isclass(program):
        try:
            inspect.signature(program).bind()
        except TypeError:
            raise InputError(f'trace: {name} needs arguments; give them in Python, as "FILE.py:{name}(...)".') from None
        program = program()
    elif inspect.isfunction(program) and not inspect.signature(program).parameters:
        program = program()
    program, *given = program if isinstance(program, tuple | list) and program else (program,)
    return program, given


def _split(given: list[Any], arguments: list[Argument], arrays: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(arguments, arrays, strict=True))
    keywords = {argument.keyword: array for argument, array in pairs if argument.keyword}
    return [*given, *(array for argument, array in pairs if not argument.keyword)], keywords


def _torch(program: Any, given: list[Any], arguments: list[Argument], dtype: str, flags: Mapping[str, Any]) -> Traced:
    torch = optional("torch")
    if flags["while_trips"]:
        raise InputError("--while-trips: is for JAX; a PyTorch loop is counted as it runs, so leave it out.")
    is_module = isinstance(program, torch.nn.Module)
    if dtype and is_module:
        program = program.to(getattr(torch, dtype))
    weights = (weight.dtype for weight in (program.parameters() if is_module else ()) if weight.is_floating_point())
    usual = getattr(torch, dtype) if dtype else next(weights, torch.bfloat16)
    tensors = [
        torch.empty(argument.shape, dtype=getattr(torch, argument.dtype) if argument.dtype else usual, device="meta")
        for argument in arguments
    ]
    for tensor in tensors:
        tensor.requires_grad_(tensor.is_floating_point() and not is_module)
    args, kwargs = _split(given, arguments, tensors)
    trace = trace_torch(program, *args, backward=flags["backward"], autocast=flags["autocast"], **kwargs)
    return trace, str(usual).removeprefix("torch.")


def _jax(program: Any, given: list[Any], arguments: list[Argument], dtype: str, flags: Mapping[str, Any]) -> Traced:
    jax = optional("jax")
    if flags["autocast"]:
        raise InputError("--autocast: is for PyTorch; give a JAX function's shapes their types, or use --dtype.")
    dtypes = (jax.dtypes.canonicalize_dtype(argument.dtype or dtype or "bfloat16") for argument in arguments)
    arrays = [jax.ShapeDtypeStruct(argument.shape, own) for argument, own in zip(arguments, dtypes, strict=True)]
    args, kwargs = _split(given, arguments, arrays)
    return trace_jax(program, *args, backward=flags["backward"], while_trips=flags["while_trips"], **kwargs), "bfloat16"

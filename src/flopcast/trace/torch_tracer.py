"""From a PyTorch module or function and its arguments to a recording."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from flopcast.errors import InputError, quoted
from flopcast.notes import Notes
from flopcast.trace import torch_as_gpu
from flopcast.trace.record import Recording
from flopcast.trace.torch_recorder import Recorder, Scopes
from flopcast.trace.torch_tensors import Tensors

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# By a part of the error that each raises on meta tensors.
_NOT_COVERED = {
    "FlexAttention": "flex_attention is not covered; trace scaled_dot_product_attention with the same mask.",
    "FSDP parameters": "FSDP is not covered; trace the plain module, and make that the model of a job with zero 3.",
    "'lengths' argument": "pack_padded_sequence needs the lengths, which set its shapes; trace the padded batch.",
}


def record_torch(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, name: str, backward: bool, autocast: Any
) -> Recording:
    """The module is left as it was: its tensors are swapped for meta ones only while it runs."""
    half = _AUTOCAST.get(autocast, autocast)
    if half not in (None, *_AUTOCAST.values()):
        raise InputError(f"autocast: {quoted(autocast)} is not covered; choose from {', '.join(_AUTOCAST)}.")
    tensors, notes, module = Tensors(), Notes(), getattr(module, "_orig_mod", module)
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        notes.warn("DistributedDataParallel's own all-reduces are not traced; a training job with dp prices them.")
    recorder, owner = Recorder(tensors, notes), getattr(module, "__self__", module)
    with ExitStack() as stack:
        for context in (unset_fake_temporarily(), torch.inference_mode(False), torch_as_gpu.gpu_operators()):
            stack.enter_context(context)
        stack.enter_context(_optimizers_kept())
        held = stack.enter_context(_on_meta(owner, tensors))
        kwargs = _with_full_mask(kwargs, notes)
        args, kwargs = tree_map_only(torch.Tensor, lambda each: _argument(each, tensors), (tuple(args), dict(kwargs)))
        given = _tensors_of((args, kwargs)) + held
        inputs = tuple(map(tensors.operand, given))
        passed = len(tensors.weights)
        for context in (
            _scoped(owner, recorder.scopes),
            recorder,
            torch_as_gpu.AsGpu(recorder, tensors),
            torch.enable_grad(),
        ):
            stack.enter_context(context)
        with torch.autocast("cpu", half) if half else nullcontext():
            result = _result(module, args, kwargs)
        outputs = _outputs(result)
        if backward:
            _run_backward(outputs)
        given += (reached := tensors.weights[passed:])
        inputs += tuple(map(tensors.operand, reached))
        gradients = tuple(tensors.operand(each.grad) for each in given if each.is_leaf and each.grad is not None)
        results = tuple(map(tensors.operand, outputs))
    remarks = (tuple(dict.fromkeys(each)) for each in (recorder.unpriced, notes.assumed, notes.warnings))
    return Recording(name, "torch", tuple(recorder.calls), inputs, results, gradients, *remarks)


def _result(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return module(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        for sign, message in _NOT_COVERED.items():
            if sign in str(error):
                raise InputError(message) from None
        raise


@contextmanager
def _optimizers_kept() -> Iterator[None]:
    """A step that is traced must not leave meta tensors in a real optimizer."""
    states: dict[Any, Any] = {}

    def set_aside(optimizer: Any, *_: Any) -> None:
        if optimizer not in states:
            states[optimizer], optimizer.state = optimizer.state, defaultdict(dict)

    try:
        with register_optimizer_step_pre_hook(set_aside):
            yield
    finally:
        for optimizer, state in states.items():
            optimizer.state = state


def _with_full_mask(kwargs: Mapping[str, Any], notes: Notes) -> Mapping[str, Any]:
    """Models from transformers look into this one."""
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or (type(mask) is torch.Tensor and not mask.is_meta):
        return kwargs
    notes.assume("attention_mask", "all ones", "it has no values")
    return {**kwargs, "attention_mask": torch.ones((), dtype=mask.dtype, device="cpu").expand(mask.shape)}


def _argument(tensor: Any, tensors: Tensors) -> Any:
    return tensors.stand_in(tensor, "weight" if isinstance(tensor, torch.nn.Parameter) else "input")


def _tensors_of(tree: Any) -> list[Any]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _outputs(result: Any) -> list[Any]:
    """A result with a `loss`, as those of transformers have, stands for that alone."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    return _tensors_of(loss) or _tensors_of(result) or _tensors_of(getattr(result, "__dict__", None))


def _run_backward(outputs: list[Any]) -> None:
    roots = [each for each in outputs if each.requires_grad]
    if not roots:
        raise InputError("backward: no result depends on a tensor that requires a gradient; set requires_grad on one.")
    torch_as_gpu.backward(roots, [torch.empty_like(each) for each in roots])


@contextmanager
def _on_meta(module: Any, tensors: Tensors) -> Iterator[list[Any]]:
    modules = list(module.modules()) if isinstance(module, torch.nn.Module) else []
    if any(torch.nn.parameter.is_lazy(each) for part in modules for each in part._parameters.values()):
        raise InputError("module: has lazy parameters, whose shapes are not known yet; call it once before tracing.")
    # A forward pass may also leave tensors behind in plain attributes, such as a cache.
    tables = [
        (table, dict(table.items())) for part in modules for table in (part._parameters, part._buffers, vars(part))
    ]
    try:
        for part in modules:
            for table, role in ((part._parameters, "weight"), (part._buffers, "constant")):
                for key in [key for key, each in table.items() if each is not None]:
                    table[key] = tensors.stand_in(table[key], role)  # type: ignore[arg-type]
        held = (each for part in modules for each in (*part._parameters.values(), *part._buffers.values()))
        yield list({id(each): each for each in held if each is not None}.values())
    finally:
        for table, before in tables:
            if isinstance(table, dict):  # a scripted module's is not
                table.clear()
            for key, each in before.items():
                table[key] = each


@contextmanager
def _scoped(module: Any, scopes: Scopes) -> Iterator[None]:
    names = {id(each): name for name, each in module.named_modules()} if isinstance(module, torch.nn.Module) else {}

    def enter(part: Any, _: Any) -> None:
        # One that the caller does not own, such as one that all layers share, is named after its class.
        if id(part) not in names or not names[id(part)].startswith(scopes.stack[-1]):
            prefix = f"{scopes.stack[-1]}.{type(part).__name__}".lstrip(".")
            names.update((id(each), name) for name, each in part.named_modules(prefix=prefix))
        scopes.stack.append(names[id(part)])
        scopes.changed()

    def leave(*_: Any) -> None:
        scopes.stack.pop()
        scopes.changed()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield

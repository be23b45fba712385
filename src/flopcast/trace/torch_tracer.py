"""From a PyTorch module or function and its arguments to a recording.

Modules and optimizers hold meta tensors while a program is traced, and are then left as they were.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.trace import torch_as_gpu
from flopcast.trace.attention import note_masks
from flopcast.trace.record import Call, Operand, Recording
from flopcast.trace.refusals import refusing
from flopcast.trace.torch_data_parallel import data_parallelism
from flopcast.trace.torch_higher_order import higher_order_operators
from flopcast.trace.torch_inputs import with_usual_values
from flopcast.trace.torch_recorder import Recorder, Scopes
from flopcast.trace.torch_tensors import Tensors

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# By a part of the error that each raises on meta tensors.
_NOT_COVERED = {
    "'indices' to have": "Token ids are integers; write their shape as 8x2k:int64, or give them that dtype.",
    "FSDP-managed": "FullyShardedDataParallel is not covered; use fully_shard.",
    "CausalBias": "CausalBias is not covered; use is_causal, or a mask made with tril.",
    "'lengths' argument": "pack_padded_sequence needs the lengths, which set its shapes; trace the padded batch.",
    "No backend type associated": "batch_isend_irecv is not covered; call isend and irecv one by one.",
    "_sparse_coo_tensor": "Sparse tensors and sparse gradients are not covered; trace dense ones, with sparse=False.",
    "data is not allocated": "An op, such as ctc_loss, reads its data outside any kernel; trace without that op.",
}
_WAY_ROUND = "Check the code and the shapes. If it runs on real tensors, make that step a custom op with register_rule."
MOST_NESTING = 4  # of objects within objects


def record_torch(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, name: str, backward: bool, autocast: Any
) -> Recording:
    """The module is left as it was: its tensors are swapped for meta ones only while it runs."""
    tensors, notes, module = Tensors(), Notes(), getattr(module, "_orig_mod", module)
    half = _checked(module, autocast)
    recorder, owner = Recorder(tensors, notes), getattr(module, "__self__", module)
    with ExitStack() as stack:
        for context in (refusing(_NOT_COVERED, _WAY_ROUND), unset_fake_temporarily(), torch.inference_mode(False)):
            stack.enter_context(context)
        stack.enter_context(torch_as_gpu.gpu_operators())
        stack.enter_context(torch_as_gpu.checks_passing(notes))
        optimizers, held = stack.enter_context(optimizers_kept(recorder)), stack.enter_context(on_meta(owner, tensors))
        args, kwargs = replaced(lambda each: _argument(each, tensors), with_usual_values(module, args, kwargs, notes))
        given = tensors_of((args, kwargs), MOST_NESTING) + held
        inputs, passed = tuple(map(tensors.operand, given)), len(tensors.weights)
        for context in (_scoped(owner, recorder.scopes), recorder, torch_as_gpu.AsGpu(recorder, tensors)):
            stack.enter_context(context)
        for context in (higher_order_operators(recorder), data_parallelism(recorder), torch.enable_grad()):
            stack.enter_context(context)
        with torch.autocast("cpu", half) if half else nullcontext():
            outputs, others = _outputs(module(*args, **kwargs))
        if backward:
            _run_backward(outputs)
        given += (reached := tensors.weights[passed:])
        gradients = [argument.grad for argument in given if argument.is_leaf and argument.grad is not None]
        state = [tensor for tensor in tensors_of([list(each.state.values()) for each in optimizers]) if tensor.dim()]
        inputs += tuple(map(tensors.operand, reached + state))
        results = [tuple(map(tensors.operand, x)) for x in (outputs, gradients, [*others, *state, *tensors.changed])]
        calls = _as_later_step(recorder.calls, tuple(map(tensors.operand, state)))
    note_masks(calls, notes)
    return Recording(name, "torch", calls, inputs, results[0], results[1], results[2]).noted(recorder.unpriced, notes)


def _checked(module: Any, autocast: Any) -> Any:
    """Gives autocast's type."""
    if isinstance(module, type) and issubclass(module, torch.nn.Module):
        raise InputError(f"module: {module.__name__} is a class; give an instance, such as {module.__name__}().")
    if (half := _AUTOCAST.get(autocast, autocast)) not in (None, *_AUTOCAST.values()):
        raise InputError(f"autocast: {quoted(autocast)} is not covered; choose from {', '.join(_AUTOCAST)}.")
    return half


def _as_later_step(calls: list[Call], state: tuple[Operand, ...]) -> tuple[Call, ...]:
    """An optimizer's first step fills its state with zeros. Every later one reads it."""
    buffers = {operand.array.buffer for operand in state}
    return tuple(call for call in calls if call.inputs or buffers.isdisjoint(x.array.buffer for x in call.outputs))


def _argument(tensor: Any, tensors: Tensors) -> Any:
    return tensors.stand_in(tensor, "weight" if isinstance(tensor, torch.nn.Parameter) else "input")


def _outputs(result: Any) -> tuple[list[Any], list[Any]]:
    """Its tensors, and what else it holds, such as a KV cache. A result with a `loss` stands for that alone."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    everything = tensors_of(loss) or tensors_of(result, MOST_NESTING)
    return tensors_of(loss) or tensors_of(result) or everything, everything


def _run_backward(outputs: list[Any]) -> None:
    """Of logits and the loss that is made from them, only the loss starts the pass."""
    roots = [operand for operand in outputs if operand.requires_grad]
    if not roots:
        raise InputError("backward: no result depends on a tensor that requires a gradient; set requires_grad on one.")
    behind: set[Any] = set()
    waiting = [tensor.grad_fn for tensor in roots if tensor.numel() == 1 and tensor.grad_fn]
    while waiting:
        found = {edge for edge in waiting.pop().next_functions if edge[0]} - behind
        behind |= found
        waiting += (node for node, _ in found)
    roots = [tensor for tensor in roots if (tensor.grad_fn, tensor.output_nr) not in behind]
    torch_as_gpu.backward(roots, [torch.empty_like(tensor) for tensor in roots])


@contextmanager
def _scoped(module: Any, scopes: Scopes) -> Iterator[None]:
    names = {id(child): name for name, child in module.named_modules()} if isinstance(module, torch.nn.Module) else {}

    def enter(part: Any, _: Any) -> None:
        # One that the caller does not own, such as one that all layers share, is named after its class.
        if id(part) not in names or not names[id(part)].startswith(scopes.stack[-1]):
            prefix = f"{scopes.stack[-1]}.{type(part).__name__}".lstrip(".")
            names.update((id(module), name) for name, module in part.named_modules(prefix=prefix))
        scopes.enter(names[id(part)])

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(lambda *_: scopes.leave(), always_call=True),
    ):
        yield


def tensors_of(tree: Any, nesting: int = 0) -> list[Any]:
    """With `nesting`, also those that objects hold, such as a dataclass or a KV cache."""
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif nesting and _is_holder(leaf):
            found += tensors_of(vars(leaf), nesting - 1)
    return found


def replaced(change: Callable[[Any], Any], tree: Any, nesting: int = MOST_NESTING) -> Any:
    """An object that holds tensors is copied, so that the program cannot change the user's."""

    def leaf(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return change(each)
        if tensors_of(each, nesting):
            each = copy.copy(each)
            vars(each).update(replaced(change, vars(each), nesting - 1))
        return each

    return tree_map(leaf, tree)


def _is_holder(value: Any) -> bool:
    """PyTorch's own objects, such as a mesh or an optimizer, are left alone."""
    is_own = any(cls.__module__.partition(".")[0] == "torch" for cls in type(value).__mro__)
    return hasattr(value, "__dict__") and not (is_own or callable(value) or inspect.ismodule(value))


@contextmanager
def optimizers_kept(recorder: Recorder) -> Iterator[list[Any]]:
    """Gives the optimizers that have stepped. Their kernels for many tensors at once do not take meta ones."""
    stepped: list[Any] = []
    with_foreach: list[Any] = []

    def set_aside(optimizer: Any, *_: Any) -> None:
        if optimizer not in stepped:
            stepped.append(optimizer)
            if any(group.get("foreach", False) is not False or group.get("fused") for group in optimizer.param_groups):
                with_foreach.append(optimizer)
                recorder.notes.assume("optimizer", "foreach, even if fused", "compiled, it is one pass")
            stack.enter_context(patch.object(optimizer, "state", defaultdict(dict)))
            for group in optimizer.param_groups:
                plain = {key: False for key in ("foreach", "fused", "capturable") if key in group}
                stack.enter_context(patch.dict(group, plain))
        recorder.in_foreach = optimizer in with_foreach

    def finish(*_: Any) -> None:
        recorder.in_foreach = False

    with ExitStack() as stack, register_optimizer_step_pre_hook(set_aside), register_optimizer_step_post_hook(finish):
        yield stepped


@contextmanager
def on_meta(module: Any, tensors: Tensors) -> Iterator[list[Any]]:
    """Gives the module's tensors."""
    modules = list(module.modules()) if isinstance(module, torch.nn.Module) else []
    if any(torch.nn.parameter.is_lazy(parameter) for part in modules for parameter in part._parameters.values()):
        raise InputError("module: has lazy parameters, whose shapes are not known yet; call it once before tracing.")
    # A forward pass may also leave a cache behind in a plain attribute, or hooks and an attribute that records them.
    tables = [
        (table, dict(table.items()))
        for part in modules
        for table in (part._parameters, part._buffers, part._forward_pre_hooks, part._forward_hooks, vars(part))
    ]
    try:
        for part in modules:
            for table, role in ((part._parameters, "weight"), (part._buffers, "constant")):
                for key in [key for key, value in table.items() if value is not None]:
                    table[key] = tensors.stand_in(table[key], role)  # type: ignore[arg-type]
        held = (parameter for part in modules for parameter in (*part._parameters.values(), *part._buffers.values()))
        yield list({id(tensor): tensor for tensor in held if tensor is not None}.values())
    finally:
        for table, before in tables:
            if isinstance(table, dict):  # a scripted module's is not
                table.clear()
            for key, each in before.items():
                table[key] = each

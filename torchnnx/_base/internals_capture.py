"""The private names of torch's that capturing a step needs. See internals.py."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from torchnnx._base.internals import (
    GROUPS,
    _has_kernel,
    _innermost_transform,
    _needed_for,
    _present,
    find,
    forget_version,
)

_FEATURE = "compiled steps"

_private = _needed_for(_FEATURE)
OpOverload = _private("_ops.OpOverload")
DispatchMode = _private("utils._python_dispatch:TorchDispatchMode")
FakeTensorMode = _private("_subclasses.fake_tensor.FakeTensorMode")
LeafNode = _private("_C._functions.AccumulateGrad")
function_modes_disabled = _private("_C._is_torch_function_all_disabled")
without_transforms = _private("_functorch.pyfunctorch:temporarily_clear_interpreter_stack")
below_transform = _private("_functorch.pyfunctorch:temporarily_pop_interpreter_stack")
python_kernels = _private("_C._EnablePythonDispatcher")  # with which more ops take symbolic sizes
wrapper_subclass = _private("Tensor._make_wrapper_subclass")
push_dispatch_mode = _private("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = _private("_C._pop_torch_dispatch_stack")
copy_each = _private("_foreach_copy_")
declared_batch_norm = _private("ops.aten._native_batch_norm_legit.default")
set_write_counts = _private("_C._autograd._unsafe_set_version_counter")
current_pass = _private("_C._current_graph_task_id")
running_node = _private("_C._current_autograd_node")
pass_keeps_graph = _private("_C._autograd._get_current_graph_task_keep_graph")
run_engine = _private("autograd.Variable._execution_engine.run_backward")
engine_entry = _private("autograd.graph._engine_run_backward")  # of `grad` and `backward`
script_parts = _private("_C._jit_debug_module_iterators")
script_optimizes = _private("_C._get_graph_executor_optimize")
set_script_optimizes = _private("_C._set_graph_executor_optimize")
mkldnn_enabled = _private("_C._get_mkldnn_enabled")
set_mkldnn_enabled = _private("_C._set_mkldnn_enabled")
is_deterministic = _private("_C._get_deterministic_algorithms")
set_fp32_precision = _private("_C._set_fp32_precision_setter")
extension = find("_C")
_COMPOSITE = _private("_C.DispatchKey.CompositeImplicitAutograd")
_VMAP = _private("_C._functorch.TransformType.Vmap")
# Looked up on first use, since they import sympy and Dynamo.
_PRINTER = "utils._sympy.printers:PythonPrinter"
_MARKS = ("_dynamo:mark_static", "_dynamo:maybe_mark_dynamic")
GROUPS[_FEATURE] += [_PRINTER, *_MARKS]

schema_of = operator.attrgetter("_schema")
version_of = operator.attrgetter("_version")
address_of = operator.attrgetter("_cdata")  # of the C++ object behind a storage or a generator
# What a tensor can tell of itself: that which no guard could hold, and that which one can.
UNGUARDED_ATTRIBUTES = ("_version", "_base", "_cdata", "is_set_to", "storage")
RARE_FLAGS = ("_is_view", "is_inference", "is_pinned", "is_shared", "output_nr", "retains_grad")
HISTORY_ATTRIBUTES = ("grad_fn", "_grad_fn")
GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def require_all() -> None:
    for path in GROUPS[_FEATURE]:
        _present(find(path, _FEATURE))


def innermost_is_vmap() -> bool:
    return _innermost_transform().key() == _VMAP


def gives_sparse_gradient(node: Any) -> bool:
    """Of one of stock's nodes, such as an embedding's."""
    return any(
        getattr(node, name, False) is True for name in ("_saved_sparse", "_saved_sparse_grad")
    )


def unpack_afresh(context: Any) -> None:
    """Each look at a Function's saved tensors then gives new ones, with their first history."""
    with contextlib.suppress(RuntimeError):  # freed or changed, which its own look will find too
        if all(each.unpack_hook is None for each in context._raw_saved_tensors):
            for position in range(len(context.saved_tensors)):
                forget_version(context, position)


def targets_of_pass(frame: FrameType | None) -> Sequence[Any]:
    """The inputs of the `grad` that has entered the engine in this frame, if one has."""
    if frame is None or frame.f_code is not engine_entry.__code__:
        return ()
    arguments = frame.f_locals[frame.f_code.co_varnames[1]]
    return arguments[3] if len(arguments) > 3 else ()


def script_methods(module: Any) -> list[Any]:
    return [module._get_method(name) for name in module._method_names()]


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The op in terms of others, if it has no kernel of its own."""
    try:
        is_composite = _has_kernel(op.name(), _COMPOSITE) and not _has_kernel(op.name(), "CPU")
    except RuntimeError:  # TorchScript has ops that the dispatcher lacks
        return None
    return functools.partial(op._op_dk, _COMPOSITE) if is_composite else None


def new_size(sizes: Any, name: str, value: int) -> torch.SymInt:
    """A symbol of a `ShapeEnv`, which takes it to be 2 or more. The imports take a second."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = sizes.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return sizes.create_symintnode(symbol, hint=value)


def size_as_text(expression: Any) -> str:
    """A symbolic size as Python."""
    return find(_PRINTER, _FEATURE)().doprint(expression)


def mark_for_dynamo(tensor: torch.Tensor, axis: int, varies: bool) -> None:
    find(_MARKS[varies], _FEATURE)(tensor, axis)

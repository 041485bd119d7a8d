"""Torch's private names; a missing one fails the import.

Only `forward_ad._current_level` is read elsewhere, since it changes and is needed in every call.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext as DefaultDeviceMode  # noqa: F401

Function = TypeVar("Function", bound=Callable[..., Any])


def _private(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"torchnnx needs torch.{path}, which torch {torch.__version__} lacks; "
            "upgrade torchnnx or install an older torch"
        ) from None


SingleLevelFunction = _private("autograd.function._SingleLevelFunction")
LeafNode = _private("_C._functions.AccumulateGrad")
transforms_active = _private("_C._are_functorch_transforms_active")
transform_level = _private("_C._functorch.maybe_current_level")
forward_grad_enabled = _private("_C._is_fwd_grad_enabled")
forward_grad_mode = _private("autograd.forward_ad._set_fwd_grad_enabled")
unpack_dual = _private("_unpack_dual")
autocast_enabled = _private("_C._is_any_autocast_enabled")
without_autocast = _private("_C._DisableAutocast")
profiler_enabled = _private("_C._autograd._profiler_enabled")
profiler_event = _private("_C._profiler._RecordFunctionFast")
function_mode_enabled = _private("_C._is_torch_function_mode_enabled")
function_mode_count = _private("_C._len_torch_function_stack")
function_mode_at = _private("_C._get_function_stack_at")
push_function_mode = _private("_C._push_on_torch_function_stack")
pop_function_mode = _private("_C._pop_torch_function_stack")
push_saved_tensor_hooks = _private("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = _private("_C._autograd._pop_saved_tensors_default_hooks")
attention_backend = _private("_fused_sdp_choice")  # 0 for the one that is not fused
dispatch_mode_count = _private("_C._len_torch_dispatch_stack")
is_jit_tracing = _private("_C._is_tracing")
has_storage = _private("_C._has_storage")
is_lazy_zero = _private("Tensor._is_zerotensor")
unwrap_batched = _private("_C._functorch._unwrap_batched")
wrap_batched = _private("_C._functorch._add_batch_dim")
is_older_batched = _private("_C._functorch.is_legacy_batchedtensor")
unwrap_older_batched = _private("_remove_batch_dim")
wrap_older_batched = _private("_add_batch_dim")
unsafe_view = _private("ops.aten._unsafe_view.default")
convolution = _private("_convolution")  # takes cuDNN's settings with each call
cudnn_enabled = _private("_C._get_cudnn_enabled")
cudnn_deterministic = _private("_C._get_cudnn_deterministic")
set_cudnn_deterministic = _private("_C._set_cudnn_deterministic")
cudnn_benchmark = _private("_C._get_cudnn_benchmark")
set_cudnn_benchmark = _private("_C._set_cudnn_benchmark")
fp32_precision = _private("_C._get_fp32_precision_getter")
current_pass = _private("_C._current_graph_task_id")
pass_runs_every_node = _private("autograd._is_checkpoint_valid")
will_execute = _private("_C._will_engine_execute_node")
traceable_grad = _private("_functorch.eager_transforms._autograd_grad")  # Dynamo refuses `grad`

# The methods of a graph node through which it, or a tensor that it made, gets a hook.
HOOK_METHODS = ("register_hook", "register_prehook", "_register_hook_dict")
# What `Module.__call__` looks up on the instance. It runs the hooks and `forward`.
MODULE_CALL = "_call_impl"

_single_level_allowed = _private("_C._functorch.get_single_level_autograd_function_allowed")
_allow_single_level = _private("_C._functorch.set_single_level_autograd_function_allowed")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
dynamo_callback = _private("_C._dynamo.eval_frame.get_eval_frame_callback")
_SKIP = _private("_C._dynamo.eval_frame._FrameAction.SKIP")
_DEFAULT = _private("_C._dynamo.eval_frame._FrameAction.DEFAULT")
_FrameStrategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
_below_autograd = _private("_C._AutoDispatchBelowAutograd")
_set_grad_enabled = _private("_C._set_grad_enabled")
_set_forward_grad_enabled = _private("_C._set_fwd_grad_enabled")
_innermost_transform = _private("_C._functorch.peek_interpreter_stack")
_as_vmap = _private("_C._functorch.CVmapInterpreterPtr")
_BATCHED = _private("_C.DispatchKeySet")(_private("_C.DispatchKey.FuncTorchBatched"))
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_any_global_hook = _private("nn.modules.module._has_any_global_hook")
_NO_FUNCTION_HANDLER = _private("_C._disabled_torch_function_impl")
_TRACING_TYPES = (
    _private("_subclasses.fake_tensor.FakeTensor"),
    _private("_subclasses.functional_tensor.FunctionalTensor"),
)
_private("Tensor._version")
_private(f"nn.Module.{MODULE_CALL}")
for _name in ("_input_metadata", "_register_hook_dict", "apply", "materialize_grads", "to_save"):
    _private(f"autograd.Function._backward_cls.{_name}")
_private("autograd.forward_ad._current_level")

below_vmap = functools.partial(_private("_C._ExcludeDispatchKeyGuard"), _BATCHED)
saved_tensor_hooks = functools.partial(_saved_tensor_hooks, True)  # the innermost pair, or None
node_class_of = operator.attrgetter("_backward_cls")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None and unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def innermost_vmap() -> tuple[int, int]:
    """Its level and its size."""
    transform = _innermost_transform()  # `_as_vmap` points into it, and does not keep it alive
    return transform.level(), _as_vmap(transform).batchSize()


def may_be_differentiated() -> bool:
    """Whether reverse mode, forward mode or a transform could be watching what runs now."""
    return torch.is_grad_enabled() or in_dual_level() or transforms_active()


def redefines_ops(kind: Any) -> bool:
    """Whether a tensor subclass gives torch's ops a meaning of its own, as DTensor does."""
    if issubclass(kind, _TRACING_TYPES):
        return False
    for base in kind.__mro__[: kind.__mro__.index(Tensor)]:
        handler = base.__dict__.get("__torch_function__", _NO_FUNCTION_HANDLER)
        if handler is not _NO_FUNCTION_HANDLER or "__torch_dispatch__" in base.__dict__:
            return True
    return False


def apply_at_one_level(function: Any, *args: Any) -> Any:
    allowed = _single_level_allowed()
    _allow_single_level(True)
    try:
        return function.apply(*args)
    finally:
        _allow_single_level(allowed)


def call_below_autograd(op: Any, args: Sequence[Any], grad_mode: bool, forward_mode: bool) -> Any:
    """For a Function's `forward`: `apply` has turned both modes off, and restores them itself."""
    _set_grad_enabled(grad_mode)
    _set_forward_grad_enabled(forward_mode)
    with _below_autograd():
        return op(*args)


def keep_dynamo_out(function: Function) -> Function:
    """Stops Dynamo from compiling `function`, or what it calls, when C++ calls back into it.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call.
    """
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP, _SKIP))
    return function


def start_no_graph_at(function: Function) -> Function:
    """Dynamo then begins at what `function` calls. Its limit on recompiling is per function."""
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP, _DEFAULT))
    return function


def _push_and_pop(mode: Any) -> None:
    push_function_mode(mode)
    pop_function_mode()


def announce_to_dynamo(mode: Any) -> None:
    """It takes a graph's first change of modes for a side effect, which a checkpoint refuses."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        _push_and_pop, mode
    )


def is_compiled_checkpoint(function: Any) -> bool:
    """Under Dynamo, a mode sees a checkpoint as one call, of this op on the function."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return keep_dynamo_out(lambda *args: function(*args))


def expected_cotangent(node: Any, output: int) -> tuple[tuple[int, ...], torch.dtype]:
    metadata = node._input_metadata[output]
    return tuple(metadata.shape), metadata.dtype


def cotangent_elements(node: Any) -> int:
    return sum(math.prod(metadata.shape) for metadata in node._input_metadata)


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hooks_saved_tensors() -> bool:
    """Whether what is saved now goes through hooks, as under a checkpoint.

    They may hand back anything, and a recomputation must save the same tensors in any context.
    """
    return saved_tensor_hooks() is not None


def is_compiled(module: torch.nn.Module) -> bool:
    """By its `compile` method."""
    return module._compiled_call_impl is not None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module could do more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _any_global_hook()
    )

"""The only module that touches torch's private names; a missing one fails the import."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext


def _private(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"torchnnx needs torch.{path}, which torch {torch.__version__} lacks; "
            "upgrade torchnnx or install an older torch"
        ) from None


SingleLevelFunction = _private("autograd.function._SingleLevelFunction")
transforms_active = _private("_C._are_functorch_transforms_active")
below_autograd = _private("_C._AutoDispatchBelowAutograd")
forward_grad_enabled = _private("_C._is_fwd_grad_enabled")
forward_grad_mode = _private("autograd.forward_ad._set_fwd_grad_enabled")
unpack_dual = _private("_unpack_dual")
autocast_enabled = _private("_C._is_any_autocast_enabled")
without_autocast = _private("_C._DisableAutocast")
profiler_enabled = _private("_C._autograd._profiler_enabled")
current_pass = _private("_C._current_graph_task_id")
pass_runs_every_node = _private("autograd._is_checkpoint_valid")
will_execute = _private("_C._will_engine_execute_node")
traceable_grad = _private("_functorch.eager_transforms._autograd_grad")  # Dynamo refuses `grad`

# The methods of a graph node through which it, or a tensor that it made, gets a hook.
HOOK_METHODS = ("register_hook", "register_prehook", "_register_hook_dict")

_single_level_allowed = _private("_C._functorch.get_single_level_autograd_function_allowed")
_allow_single_level = _private("_C._functorch.set_single_level_autograd_function_allowed")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
_SKIP = _private("_C._dynamo.eval_frame._FrameAction.SKIP")
_SKIP_WITH_CALLEES = _private("_C._dynamo.eval_frame._FrameExecStrategy")(_SKIP, _SKIP)
_function_mode_enabled = _private("_C._is_torch_function_mode_enabled")
_function_mode_count = _private("_C._len_torch_function_stack")
_function_mode_at = _private("_C._get_function_stack_at")
_keys_of = _private("_C._dispatch_keys")
_thread_keys = _private("_C._dispatch_tls_local_include_set")
_transform_level = _private("_C._functorch.maybe_current_level")
_innermost_transform = _private("_C._functorch.peek_interpreter_stack")
_as_vmap = _private("_C._functorch.CVmapInterpreterPtr")
_unwrap_batched = _private("_C._functorch._unwrap_batched")
_wrap_batched = _private("_C._functorch._add_batch_dim")
_without_keys = _private("_C._ExcludeDispatchKeyGuard")
_BATCHED = _private("_C.DispatchKeySet")(_private("_C.DispatchKey.FuncTorchBatched"))
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_any_global_hook = _private("nn.modules.module._has_any_global_hook")
_NO_FUNCTION_HANDLER = _private("_C._disabled_torch_function_impl")
_TRACING_TYPES = (
    _private("_subclasses.fake_tensor.FakeTensor"),
    _private("_subclasses.functional_tensor.FunctionalTensor"),
)
_private("Tensor._version")
for _name in ("_input_metadata", "_register_hook_dict", "apply", "materialize_grads", "to_save"):
    _private(f"autograd.Function._backward_cls.{_name}")
_private("autograd.forward_ad._current_level")


def _all_keys_but(*names: str) -> int:
    key_set, key = _private("_C.DispatchKeySet"), _private("_C._parse_dispatch_key")
    return ~functools.reduce(operator.or_, [key_set(key(name)).raw_repr() for name in names])


_SPECIAL_THREAD_KEYS = _all_keys_but("BackendSelect", "ADInplaceOrView")
_SPECIAL_TENSOR_KEYS = _all_keys_but(
    "ADInplaceOrView", "CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"
)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _only_sets_default_device() -> bool:
    return _function_mode_count() == 1 and type(_function_mode_at(0)) is DeviceContext


def is_plain_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether no transform, mode, tracer, wrapper or tangent could have a say in a call."""
    if (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS
        or (_function_mode_enabled() and not _only_sets_default_device())
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or _keys_of(tensor).raw_repr() & _SPECIAL_TENSOR_KEYS
        ):
            return False
    return True


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None and unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def vmap_kernel(op: Any, rule: Callable[..., Any], tensor_count: int) -> Callable[..., Any]:
    """Unwraps an op's tensors for its vmap rule, and wraps the results.

    `torch.library.register_vmap` does the same through pytrees, which is slow.
    """

    def kernel(*args: Any) -> Any:
        transform = _innermost_transform()  # `_as_vmap` points into it, and does not keep it alive
        level, size, tensors = (
            transform.level(),
            _as_vmap(transform).batchSize(),
            args[:tensor_count],
        )
        pairs = [(None, None) if t is None else _unwrap_batched(t, level) for t in tensors]
        tensors, dims = zip(*pairs, strict=True)
        with _without_keys(_BATCHED):
            if dims.count(None) == tensor_count:
                return op(*args)
            result, dim = rule(size, dims, *tensors, *args[tensor_count:])
        if isinstance(result, Tensor):
            return _wrap_batched(result, dim, level)
        return tuple(_wrap_batched(*pair, level) for pair in zip(result, dim, strict=True))

    return kernel


def may_be_differentiated() -> bool:
    """Whether reverse mode, forward mode or a transform could be watching what runs now."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or transforms_active()


def redefines_ops(kind: Any) -> bool:
    """Whether a tensor subclass gives torch's ops a meaning of its own, as DTensor does."""
    if issubclass(kind, _TRACING_TYPES):
        return False
    for base in kind.__mro__[: kind.__mro__.index(Tensor)]:
        handler = base.__dict__.get("__torch_function__", _NO_FUNCTION_HANDLER)
        if handler is not _NO_FUNCTION_HANDLER or "__torch_dispatch__" in base.__dict__:
            return True
    return False


@contextlib.contextmanager
def single_level_functions() -> Iterator[None]:
    allowed = _single_level_allowed()
    _allow_single_level(True)
    try:
        yield
    finally:
        _allow_single_level(allowed)


def keep_dynamo_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stops Dynamo from compiling `function`, or what it calls, when C++ calls back into it.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call.
    """
    _set_frame_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return keep_dynamo_out(lambda *args: function(*args))


def count_tensor_arguments(op: Any) -> int:
    return sum("Tensor" in str(argument.type) for argument in op._schema.arguments)


def expected_cotangent(node: Any, output: int) -> tuple[tuple[int, ...], torch.dtype]:
    metadata = node._input_metadata[output]
    return tuple(metadata.shape), metadata.dtype


def node_class_of(function: Any) -> Any:
    return function._backward_cls


def write_count(tensor: Tensor) -> int:
    return tensor._version


def hooks_saved_tensors() -> bool:
    """Whether what is saved now goes through hooks, as under a checkpoint.

    They may hand back anything, and a recomputation must save the same tensors in any context.
    """
    return _saved_tensor_hooks(True) is not None


def autograd_context() -> tuple[Any, ...]:
    """Changes when a transform, a level of dual tensors or a checkpoint is entered."""
    return _transform_level(), forward_ad._current_level, _saved_tensor_hooks(True)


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

"""Torch's private names, in groups by the feature that needs them.

A release of torch that lacks one loses that feature alone, and says so when the feature is used.
The group for compiled steps is in internals_capture.py. Only `forward_ad._current_level` is read
elsewhere, since it changes and is needed in every call.
"""

import contextlib
import functools
import importlib
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

GROUPS: dict[str, list[str]] = {}  # the paths below `torch` that each feature needs


class Missing:
    """Stands in for a name that this torch lacks."""

    def __init__(self, feature: str, path: str) -> None:
        self.message = (
            f"torchnnx needs torch.{path} for {feature}, but torch {torch.__version__} lacks it; "
            "upgrade torchnnx or install an older torch"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    __mro_entries__ = __call__  # where it stands for a base class


def find(path: str, feature: str = "") -> Any:
    """What is at a path below `torch`. A colon ends the name of a module to import first."""
    module, _, name = path.rpartition(":")
    try:
        root = importlib.import_module(f"torch.{module}") if module else torch
        return operator.attrgetter(name)(root)
    except (AttributeError, ImportError):
        return Missing(feature, path.replace(":", "."))


def _present(found: Any) -> Any:
    """For a name that is used without being called."""
    return found() if type(found) is Missing else found


def _needed_for(feature: str, *, is_essential: bool = False) -> Callable[[str], Any]:
    """What looks up the names of one group."""

    def private(path: str) -> Any:
        GROUPS.setdefault(feature, []).append(path)
        found = find(path, feature)
        if is_essential and type(found) is Missing:
            raise ImportError(found.message)
        return found

    return private


_private = _needed_for("every op", is_essential=True)
transforms_active = _private("_C._are_functorch_transforms_active")
forward_grad_enabled = _private("_C._is_fwd_grad_enabled")
autocast_enabled = _private("_C._is_any_autocast_enabled")
without_autocast = _private("_C._DisableAutocast")
without_function_modes = _private("_C.DisableTorchFunction")
without_dispatch_modes = _private("_C._DisableTorchDispatch")
is_view = _private("Tensor._is_view")
profiler_enabled = _private("_C._autograd._profiler_enabled")
function_mode_enabled = _private("_C._is_torch_function_mode_enabled")
function_mode_count = _private("_C._len_torch_function_stack")
dispatch_mode_count = _private("_C._len_torch_dispatch_stack")
_dispatch_mode_at = _private("_C._get_dispatch_stack_at")
is_jit_tracing = _private("_C._is_tracing")
has_storage = _private("_C._has_storage")
is_lazy_zero = _private("Tensor._is_zerotensor")
unsafe_view = _private("ops.aten._unsafe_view.default")
pass_runs_every_node = _private("autograd._is_checkpoint_valid")
will_execute = _private("_C._will_engine_execute_node")
_below_autograd = _private("_C._AutoDispatchBelowAutograd")
_set_grad_enabled = _private("_C._set_grad_enabled")
_set_forward_grad_enabled = _private("_C._set_fwd_grad_enabled")
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_dispatch_key = _private("_C._parse_dispatch_key")
_has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key")
_private("Tensor._version")
_private("autograd.forward_ad._current_level")
for _name in ("_input_metadata", "apply", "materialize_grads", "to_save"):
    _private(f"autograd.Function._backward_cls.{_name}")

_private = _needed_for("forward mode")
forward_grad_mode = _private("autograd.forward_ad._set_fwd_grad_enabled")
unpack_dual = _private("_unpack_dual")

_private = _needed_for("torch.func")
_SingleLevelFunction = _private("autograd.function._SingleLevelFunction")
unwrap_batched = _private("_C._functorch._unwrap_batched")
wrap_batched = _private("_C._functorch._add_batch_dim")
traceable_grad = _private("_functorch.eager_transforms._autograd_grad")  # Dynamo refuses `grad`
_single_level_allowed = _private("_C._functorch.get_single_level_autograd_function_allowed")
_allow_single_level = _private("_C._functorch.set_single_level_autograd_function_allowed")
_innermost_transform = _private("_C._functorch.peek_interpreter_stack")
_as_vmap = _private("_C._functorch.CVmapInterpreterPtr")
_without_transforms = _private("_C._DisableFuncTorch")
_key_set = _private("_C.DispatchKeySet")
_without_keys = _private("_C._ExcludeDispatchKeyGuard")

_private = _needed_for("vectorize=True and is_grads_batched")
is_older_batched = _private("_C._functorch.is_legacy_batchedtensor")
unwrap_older_batched = _private("_remove_batch_dim")
wrap_older_batched = _private("_add_batch_dim")

_private = _needed_for("the profiler")
profiler_event = _private("_C._profiler._RecordFunctionFast")

_private = _needed_for("tensor subclasses")
_NO_FUNCTION_HANDLER = _private("_C._disabled_torch_function_impl")
_FakeTensor = _private("_subclasses.fake_tensor.FakeTensor")
_FunctionalTensor = _private("_subclasses.functional_tensor.FunctionalTensor")

_private = _needed_for("accelerate and the nested derivatives")
function_mode_at = _private("_C._get_function_stack_at")
push_function_mode = _private("_C._push_on_torch_function_stack")
pop_function_mode = _private("_C._pop_torch_function_stack")
push_saved_tensor_hooks = _private("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = _private("_C._autograd._pop_saved_tensors_default_hooks")
transform_level = _private("_C._functorch.maybe_current_level")
scoped_generator = _private("utils._contextlib:context_decorator")  # as `no_grad` decorates one
_DefaultDeviceMode = _private("utils._device:DeviceContext")
_any_global_hook = _private("nn.modules.module._has_any_global_hook")
_private("nn.Module._call_impl")
_is_alias_of = _private("_C._is_alias_of")
_private("autograd.Function._backward_cls._forward_cls")

_private = _needed_for("convolutions on torch's libraries")
convolution = _private("_convolution")  # takes cuDNN's settings with each call
convolution_backend = _private("_C._select_conv_backend")
convolution_format = _private("_C._conv_determine_backend_memory_format")
cudnn_enabled = _private("_C._get_cudnn_enabled")
cudnn_deterministic = _private("_C._get_cudnn_deterministic")
set_cudnn_deterministic = _private("_C._set_cudnn_deterministic")
cudnn_benchmark = _private("_C._get_cudnn_benchmark")
set_cudnn_benchmark = _private("_C._set_cudnn_benchmark")
fp32_precision = _private("_C._get_fp32_precision_getter")

_private = _needed_for("attention on a GPU")
attention_backend = _private("_fused_sdp_choice")  # 0 for the one that is not fused
safe_softmax = _private("ops.aten._safe_softmax.default")
softmax_pullback = _private("_softmax_backward_data")

# These are only looked for among the calls, so a torch that lacks one loses nothing.
weight_norm = find("_weight_norm")
legit_batch_norm = find("_native_batch_norm_legit")
updating_batch_norm = find("ops.aten._batch_norm_with_update")
mask_is_left_aligned = find("_nested_tensor_from_mask_left_aligned")

_private = _needed_for("torch.compile")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameAction = _private("_C._dynamo.eval_frame._FrameAction")
_FrameStrategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
_FRAME_NAMES = (_set_frame_strategy, _FrameAction, _FrameStrategy)
_NO_FRAME_STRATEGY = next((each for each in _FRAME_NAMES if type(each) is Missing), None)

# The method behind `Module.__call__`. It runs the hooks and `forward`.
MODULE_CALL = "_call_impl"
# The generators in `torch.utils.checkpoint` that yield once, while the function runs.
CHECKPOINT_STEPS = [f"_checkpoint_without_reentrant_generator{end}" for end in ("", "_impl")]
# The entry of a GraphModule's `meta` that lists the attributes for a deep copy to keep.
KEPT_IN_COPIES = "_user_preserved_attributes"
# Whether CUDA's autocast runs `rms_norm` in float32. That of torch 2.11 leaves it alone.
WIDENS_RMS_NORM = _has_kernel("aten::rms_norm", "AutocastCUDA")
# What stock's fused attention takes: whether one head of keys for all queries, and which ranks.
FUSES_SHARED_HEAD = bool(torch.__version__ >= "2.14")
FUSED_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

saved_tensor_hooks = functools.partial(_saved_tensor_hooks, True)  # the innermost pair, or None
base_of = operator.attrgetter("_base")
node_class_of = operator.attrgetter("_backward_cls")


def evaluated_by_dynamo(function: Function) -> Function:
    """Dynamo then calls it while tracing. `assume_constant_result` would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


@evaluated_by_dynamo
def in_forward_mode() -> bool:
    """`in_dual_level` for code that Dynamo traces, which would read the level once for a graph."""
    return forward_ad._current_level >= 0


def is_captured() -> bool:
    """Whether `torchnnx.compile` records the ops, to replay them on other values and sizes."""
    modes = map(_dispatch_mode_at, range(dispatch_mode_count()))
    return any(hasattr(mode, "records_for_replay") for mode in modes)


def in_cuda_graph(tensor: Tensor) -> bool:
    """Whether a CUDA graph records the work on it. Then nothing may pass to or from the host."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def may_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its numbers. Our own capture checks the branch in each call."""
    if tensor.is_meta or in_cuda_graph(tensor):
        return False
    return not dispatch_mode_count() or is_captured()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work on tensors of our own, which no mode, transform or capture is to see."""
    with without_function_modes(), without_dispatch_modes(), _without_transforms():
        yield


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None and unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def innermost_vmap() -> tuple[int, int]:
    """Its level and its size."""
    transform = _innermost_transform()  # `_as_vmap` points into it, and does not keep it alive
    return transform.level(), _as_vmap(transform).batchSize()


@functools.cache
def _vmap_keys() -> Any:
    return _key_set(torch.DispatchKey.FuncTorchBatched)


def below_vmap() -> Any:
    return _without_keys(_vmap_keys())


def may_be_differentiated() -> bool:
    """Whether reverse mode, forward mode or a transform could be watching what runs now."""
    return torch.is_grad_enabled() or in_dual_level() or transforms_active()


def is_tracer_class(kind: Any) -> bool:
    """Whether tensors of this class only stand for plain ones while a program is traced."""
    return issubclass(kind, (_present(_FakeTensor), _present(_FunctionalTensor)))


def has_function_handler(kind: Any) -> bool:
    """Whether torch's functions give their results this class, as they do but for parameters."""
    return kind.__torch_function__ is not _present(_NO_FUNCTION_HANDLER)


def sets_default_device(mode: Any) -> bool:
    return type(mode) is _DefaultDeviceMode


def redefines_ops(kind: Any) -> bool:
    """Whether a tensor subclass gives torch's ops a meaning of its own, as DTensor does."""
    if is_tracer_class(kind):
        return False
    for base in kind.__mro__[: kind.__mro__.index(Tensor)]:
        handler = base.__dict__.get("__torch_function__", _NO_FUNCTION_HANDLER)
        if handler is not _NO_FUNCTION_HANDLER or "__torch_dispatch__" in base.__dict__:
            return True
    return False


def has_dispatch_key(name: str) -> bool:
    return _dispatch_key(name) is not None


def single_level_function() -> Any:
    """The base class of a Function that a transform has already unwrapped to its own level."""
    return _present(_SingleLevelFunction)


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


def _skipped_by_dynamo(function: Function, callees: str) -> Function:
    if _NO_FRAME_STRATEGY is None:
        strategy = _FrameStrategy(_FrameAction.SKIP, getattr(_FrameAction, callees))
        _set_frame_strategy(function.__code__, strategy)
    return function


def require_dynamo_support() -> None:
    """For a call that `torch.compile` is tracing."""
    if _NO_FRAME_STRATEGY is not None:
        _NO_FRAME_STRATEGY()


def keep_dynamo_out(function: Function) -> Function:
    """Stops Dynamo from compiling `function`, or what it calls, when C++ calls back into it.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call.
    """
    return _skipped_by_dynamo(function, "SKIP")


def start_no_graph_at(function: Function) -> Function:
    """Dynamo then begins at what `function` calls. Its limit on recompiling is per function."""
    return _skipped_by_dynamo(function, "DEFAULT")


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


def cotangent_elements(node: Any) -> int:
    return sum(math.prod(metadata.shape) for metadata in node._input_metadata)


def function_of_node(node: Any) -> Any:
    """The user's autograd.Function, which `torch.func` hides in one of its own."""
    backward = node._forward_cls.backward
    if backward.__module__ == "torch._functorch.autograd_function":
        return inspect.getclosurevars(backward).nonlocals["autograd_function"]
    return node._forward_cls


def wraps_other_tensors(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def share_memory(a: Tensor, b: Tensor) -> bool:
    return a is b or (has_storage(a) and has_storage(b) and _is_alias_of(a, b))


def wrap_dynamo_stance(kind: type) -> None:
    """Unless it is of that kind already. Without Dynamo, nothing has been compiled."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if hasattr(frames, "_stance") and type(frames._stance) is not kind:
        frames._stance = kind(frames._stance)


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hooks_saved_tensors() -> bool:
    """Whether what is saved now goes through hooks, as under a checkpoint.

    They may hand back anything, and a recomputation must save the same tensors in any context.
    """
    return saved_tensor_hooks() is not None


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


def forget_version(node: Any, position: int) -> None:
    """Lets a node unpack this saved tensor even if it was changed in place."""
    with contextlib.suppress(RuntimeError):  # it has been freed, or has hooks already
        node._raw_saved_tensors[position].register_hooks(lambda kept: kept, lambda kept: kept)

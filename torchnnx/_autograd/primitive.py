"""Makes an opaque kernel and its rules into an op that is right under every front end.

docs/front-ends.md has the reason for each step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnnx._autograd import internals, pruning
from torchnnx._autograd.internals import (
    autocast_enabled,
    forward_grad_mode,
    hidden_from_dynamo,
    hooks_saved_tensors,
    is_plain_eager,
    profiler_enabled,
)
from torchnnx._autograd.pruning import got_only_zeros, needed

__all__ = [
    "Primitive",
    "eager_apply",
    "needed",
    "needs_no_derivative",
    "primals",
    "register",
]

LIBRARY = torch.library.Library("torchnnx", "FRAGMENT")


def records_gradient(tensors: Sequence[Tensor | None]) -> bool:
    """For plain eager tensors: whether a call on them is recorded for a backward pass."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def needs_no_derivative(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a kernel may be called directly and skip what only a derivative would read."""
    return is_plain_eager(tensors) and not records_gradient(tensors)


class Primitive(torch.autograd.Function):
    """The rules of one op; `register` completes them. Tensors come first in the schema.

    `backward` is not called when every cotangent is absent or known to be zero, and may leave off
    trailing Nones. `jvp` gets None for an absent tangent, and returns a tensor for every
    floating-point output.
    """

    schema: ClassVar[str]
    kernel: ClassVar[Any]
    allocate: ClassVar[Any]  # the kernel's results, left empty: the fake kernel
    follows_autocast: ClassVar[bool] = False
    # Optional: `backward` in kernels, with an entry for every argument, for plain eager tensors in
    # a pass that nothing records.
    plain_backward: ClassVar[Any] = None

    @staticmethod
    def save(ctx: Any, result: Any, *args: Any) -> Sequence[Tensor | None]:
        """Puts the options on `ctx`, and returns the tensors that the rules will read."""
        raise NotImplementedError

    @staticmethod
    def batch(size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """The vmap rule: the result of a single call, and the position of its mapped axis."""
        raise NotImplementedError


def primals(ctx: Any) -> list[Any]:
    """The saved tensors as `jvp` must see them: without this level's tangents."""
    return [None if t is None else internals.unpack_dual(t, 0)[0] for t in ctx.saved_tensors]


def _function(
    rules: type[Primitive], base: type, forward: Callable[..., Any], plain_backward: Any = None
) -> Any:
    """A subclass of `base` that has this `forward`, and the derivatives in `rules`."""

    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        if (
            plain_backward is not None
            and cotangents[0] is not None
            and not (torch.is_grad_enabled() or ctx.zero_notes)
            and is_plain_eager(cotangents)
            and not (ctx.saved_by_hooks or autocast_enabled() or profiler_enabled())
        ):
            return plain_backward(ctx, *cotangents)
        gradients: Sequence[Tensor | None]
        if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
            gradients = pruning.keep_promise(ctx)
        elif ctx.zero_notes and not is_dynamo_compiling() and got_only_zeros(ctx, cotangents):
            gradients = pruning.pass_zeros_on(ctx, cotangents)
        elif autocast_enabled() and not is_dynamo_compiling():
            with internals.without_autocast():  # the forward pass has already chosen the dtype
                gradients = rules.backward(ctx, *cotangents)
        else:
            gradients = rules.backward(ctx, *cotangents)
        if torch.is_grad_enabled() and gradients and not is_dynamo_compiling():
            pruning.become_feeder(ctx, gradients[0])
        return (*gradients, *(None,) * (len(ctx.needs_input_grad) - len(gradients)))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with forward_grad_mode(True):  # or an outer jvp would take this one for a constant
            return rules.jvp(ctx, *tangents)

    methods: list[Any] = [forward, backward, jvp]
    function = type(base)(rules.__name__, (base,), {m.__name__: staticmethod(m) for m in methods})
    node_class = internals.node_class_of(function)
    node_class.apply = internals.keep_dynamo_out(backward)  # torch's looks it up at every call
    node_class.saved_by_hooks = False
    pruning.prepare_for_notes(node_class)
    return function


def eager_apply(rules: type[Primitive], first_result: bool = False) -> Callable[..., Any]:
    """Runs the kernel and records it for backward, past the dispatcher.

    With `first_result`, the kernel's other results are only saved.
    """
    kernel, save = rules.kernel, rules.save

    def forward(ctx: Any, *args: Any) -> Any:
        result = kernel(*args)
        if hooks_saved_tensors():
            ctx.saved_by_hooks = True
        # On small tensors, the methods that set these two cost as much as the kernel.
        ctx.materialize_grads, ctx.to_save = False, tuple(save(ctx, result, *args))
        return result[0] if first_result else result

    # Function.apply only adds the handling of transforms to its base class's.
    function = _function(rules, torch.autograd.Function, forward, rules.plain_backward)
    return super(torch.autograd.Function, function).apply


def _autograd_kernel(
    rules: type[Primitive], op: Any, tensor_count: int, direct_apply: Callable[..., Any]
) -> Callable[..., Any]:
    def forward(ctx: Any, *args_and_modes: Any) -> Any:
        *args, (grad_mode, forward_mode) = args_and_modes
        # `apply` turns both modes off, which would hide this call from outer transforms.
        with (
            torch.set_grad_enabled(grad_mode),
            forward_grad_mode(forward_mode),
            internals.below_autograd(),
        ):
            result = op(*args)
        saved = rules.save(ctx, result, *args)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        return result

    ordinary = _function(rules, rules, forward)
    single_level = _function(rules, internals.SingleLevelFunction, forward)

    def kernel(*args: Any) -> Any:
        modes = (torch.is_grad_enabled(), internals.forward_grad_enabled())
        if internals.transforms_active():
            with internals.single_level_functions():
                return single_level.apply(*args, modes)
        # Below a transform or autocast, the tensors are often plain. A compiled graph can make
        # dual tensors without the level that `is_plain_eager` looks for.
        tensors = args[:tensor_count]
        if is_plain_eager(tensors) and not internals.has_tangent(tensors):
            return direct_apply(*args) if records_gradient(tensors) else rules.kernel(*args)
        return ordinary.apply(*args, modes)

    return kernel


def _autocast_kernel(op: Any, device_type: str, *args: Any) -> Any:
    dtype = torch.get_autocast_dtype(device_type)

    def cast(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or arg.device.type != device_type:
            return arg
        return arg.to(dtype) if arg.is_floating_point() and arg.dtype != torch.float64 else arg

    with internals.without_autocast():
        return op(*map(cast, args))


def register(rules: type[Primitive]) -> Callable[..., Any]:
    """Defines `torch.ops.torchnnx.<name>`, and returns the function to call it through."""
    name = LIBRARY.define(rules.schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.torchnnx, name).default
    tensor_count = internals.count_tensor_arguments(op)
    kernel, direct_apply, casts = rules.kernel, eager_apply(rules), rules.follows_autocast
    for key, implementation in (
        ("CompositeExplicitAutograd", kernel),
        ("Autograd", _autograd_kernel(rules, op, tensor_count, direct_apply)),
        ("FuncTorchBatched", internals.vmap_kernel(op, rules.batch, tensor_count)),
    ):
        LIBRARY.impl(name, hidden_from_dynamo(implementation), key)
    torch.library.register_fake(op, rules.allocate, lib=LIBRARY)
    if casts:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            cast_and_call = functools.partial(_autocast_kernel, op, device_type)
            LIBRARY.impl(name, hidden_from_dynamo(cast_and_call), f"Autocast{device_type.upper()}")

    def call(*args: Any) -> Any:
        tensors = args[:tensor_count]
        if not is_plain_eager(tensors) or (casts and autocast_enabled()) or profiler_enabled():
            return op(*args)
        if torch.is_grad_enabled() and records_gradient(tensors):
            return direct_apply(*args)
        return kernel(*args)

    return call

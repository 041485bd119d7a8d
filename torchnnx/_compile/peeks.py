"""Sees the calls of torch's by which a function learns or changes something without an op."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchnnx._base import internals, internals_capture
from torchnnx._base.internals_capture import (
    ACCUMULATION_HOOKS,
    GRADIENT_HOOKS,
    HISTORY_ATTRIBUTES,
    RARE_FLAGS,
    UNGUARDED_ATTRIBUTES,
)
from torchnnx._compile.authors import TORCH, USER, author_of_frame
from torchnnx._compile.errors import Refusal
from torchnnx._compile.record.memory import leaves
from torchnnx._compile.record.tensors import is_ordinary, is_stand_in
from torchnnx._compile.respelled import RESPELLED
from torchnnx._compile.state.code import only_tests_result
from torchnnx._core.redirection import CORRECTING, Redirection, Table

if TYPE_CHECKING:
    from torchnnx._compile.trial import Trial

_READS = {"tolist", "item", "__float__", "__int__", "__index__", "__complex__"}
_EXPORTS = {
    **dict.fromkeys(("numpy", "__array__"), "it gives a tensor's values to NumPy"),
    **dict.fromkeys(("__repr__", "__format__"), "it prints a tensor"),
    **dict.fromkeys(
        ("__dlpack__", "__reduce_ex__", "__deepcopy__"), "it exports or deep-copies a tensor"
    ),
    **dict.fromkeys(("apply_", "map_", "map2_"), "it calls Python for each element of a tensor"),
}
# Calls that read the one-element tensors in their lists.
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
# Calls that read the values of their integer tensors.
_FROM_INTEGERS = {"tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence"}
_FILL_CONSTANTS = {"ctc_loss", "_pad_packed_sequence"}  # they write lengths with no op
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
_ACCESSORS = {"__get__", "__set__", "__delete__"}
_FOLLOWED = {"grad", "grad_dtype", GRADIENT_HOOKS, ACCUMULATION_HOOKS}
_ABOUT_ITSELF = {*UNGUARDED_ATTRIBUTES, *RARE_FLAGS, *HISTORY_ATTRIBUTES}
_WATCHED = {*_READS, *_EXPORTS, *_FROM_LISTS, *_FROM_INTEGERS, *_HOOKS, *_ACCESSORS}
_WATCHED |= {
    *_ABOUT_ITSELF,
    *RESPELLED,
    *_FILL_CONSTANTS,
    "requires_grad_",
    "_pack_padded_sequence",
}


@contextlib.contextmanager
def _without_mkldnn() -> Iterator[None]:
    before = internals_capture.mkldnn_enabled()
    try:
        internals_capture.set_mkldnn_enabled(False)
        yield
    finally:
        internals_capture.set_mkldnn_enabled(before)


def _caller(name: str) -> FrameType:
    """The frame that asks for a method or an attribute, some of which torch writes in Python."""
    frame: Any = sys._getframe()
    inner = ("__torch_function__", "handle_torch_function", name)
    while author_of_frame(frame) is TORCH and (
        frame.f_globals is globals() or frame.f_code.co_name in inner
    ):
        frame = frame.f_back
    return frame


class Peeks(Redirection):
    """A `Redirection` with no routes, since our ops take their plain ways under no other mode."""

    def __init__(self, trial: "Trial") -> None:
        super().__init__(Table({}, CORRECTING))
        self._trial = trial

    def let_past(self, call: Any) -> Any:
        return call

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, trial = getattr(function, "__name__", ""), kwargs or {}, self._trial
        for kind in types:
            if kind is not Tensor and internals.redefines_ops(kind):
                is_lazy = issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer)
                trial.refuse(Refusal(f"it uses a {kind.__name__}, a subclass", may_pass=is_lazy))
        if name not in _WATCHED:
            return function(*args, **kwargs)
        if name in RESPELLED and (result := RESPELLED[name](function, args, kwargs)) is not None:
            return result
        with trial.unobserved():
            if name == "__format__" and args[0].ndim == 0 and is_ordinary(args[0]):
                return function(trial.recorder.read(args[0]), *args[1:])
            if name in _EXPORTS:
                # An error's message may show a tensor.
                trial.refuse(Refusal(_EXPORTS[name], may_pass=name in ("__repr__", "__format__")))
            if (name in _READS or name in _EXPORTS) and is_ordinary(args[0]):
                return function(trial.recorder.read(args[0]), *args[1:], **kwargs)
            args = self._noted(function, name, args, kwargs)
        if name == "lstm":  # MKL-DNN's keeps a workspace only in grad mode, which no replay is in
            with _without_mkldnn():
                return function(*args, **kwargs)
        blanks = trial.recorder.blanks
        before, blanks.are_constants = blanks.are_constants, name in _FILL_CONSTANTS
        try:
            result = function(*args, **kwargs)
        finally:
            blanks.are_constants = before
        if name == "_pack_padded_sequence":  # its backward pass reads these
            with trial.unobserved():
                self._read_in_place(result[1])
        return result

    def _noted(self, function: Any, name: str, args: Sequence[Any], kwargs: Any) -> Sequence[Any]:
        trial = self._trial
        attribute = function.__self__.__name__ if name in _ACCESSORS else name
        if attribute in _ABOUT_ITSELF and name not in ("__set__", "__delete__"):
            self._note_question(attribute, args)
        elif name in _FROM_LISTS:
            is_index = name.endswith("item__") and type(args[1]) is tuple
            lists = args[1] if is_index else (*args, *kwargs.values())
            for each in leaves([each for each in lists if isinstance(each, list | tuple)]):
                if isinstance(each, Tensor) and each.numel() == 1:
                    trial.recorder.read(each)
        elif name in _FROM_INTEGERS:
            for each in (*args[1:], *kwargs.values()):
                if isinstance(each, Tensor) and each.dtype is torch.int64:
                    self._read_in_place(each)
        elif args and (place := trial.inputs.place_of(args[0])) is not None:
            self._note_input(place, attribute.rstrip("_"), name, args[0])
        elif name == "register_hook" and len(args) == 2:
            return args[0], trial.note_hook(*args)
        return args

    def _read_in_place(self, tensor: Tensor) -> None:
        """torch is about to read its memory, which a stand-in lacks."""
        if is_stand_in(tensor):
            raise Refusal("torch reads the memory of a tensor whose size varies")
        self._trial.recorder.read(tensor)

    def _note_question(self, attribute: str, args: Sequence[Any]) -> None:
        """The answer may depend on the caller's tensor in a way that no guard covers yet."""
        frame, inputs, table = _caller(attribute), self._trial.inputs, self._trial.recorder.table
        if author_of_frame(frame) is not USER:
            return
        for tensor in [each for each in args if isinstance(each, Tensor) and is_ordinary(each)]:
            place, value = inputs.place_of(tensor), table.find(tensor)
            if attribute in HISTORY_ATTRIBUTES:
                if not only_tests_result(frame):
                    inputs.read_history(tensor)
            elif place is not None and attribute in RARE_FLAGS:
                inputs.read_flag(place, attribute)
            elif value is not None and value.memory.source is not None:
                raise Refusal(f"it reads .{attribute} of a tensor that it did not make")

    def _note_input(self, place: int, attribute: str, name: str, tensor: Tensor) -> None:
        is_set = attribute == "requires_grad" and name != "__get__"
        if is_set or (attribute in _FOLLOWED and (attribute == "grad" or name == "__get__")):
            self._trial.inputs.follow(place, attribute)
        elif name in ("__set__", "__delete__"):
            raise Refusal(f"it sets .{attribute} of a tensor that it did not make", may_pass=True)
        elif name in _HOOKS and not (name == "retain_grad" and tensor.is_leaf):
            raise Refusal(f"it calls {name} on a tensor that it did not make", may_pass=True)

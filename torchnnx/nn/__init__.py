"""Modules on our kernels. Each that has a namesake in `torch.nn` is a subclass of it."""

from typing import TYPE_CHECKING

from torchnnx.nn import _activation, _drop_in
from torchnnx.nn._dense import Dense

_MODULES = {**_drop_in.MODULES, **_activation.MODULES}
globals().update(_MODULES)
__all__ = ["Dense"]
__all__ += list(_MODULES)

for _name in __all__:  # pickles refer to the public name, which outlives the file it is defined in
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    from torchnnx.nn._signatures import *  # noqa: F403

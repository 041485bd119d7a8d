"""The backend for devices without kernels of ours: the same functions, made of torch ops."""

# ruff: noqa: F403
from torchnnx._ops.activation.composed import *
from torchnnx._ops.columns.composed import *
from torchnnx._ops.convolution.composed import *
from torchnnx._ops.jet.composed import *
from torchnnx._ops.normalization.composed import *
from torchnnx._ops.pooling.composed import *
from torchnnx._ops.resampling.composed import *

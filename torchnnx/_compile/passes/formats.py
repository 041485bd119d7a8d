"""Makes a network's images channels-last where that is faster.

A region is the nodes that can take either format and that images connect. It changes as a whole,
with a copy wherever an image enters or leaves it, so the caller sees no change of strides.
"""

import collections
import math
from typing import Any

import torch

from torchnnx._compile.extents import is_symbolic
from torchnnx._compile.graph import Graph, Layout, Node, Value, View, map_views, values_in
from torchnnx._compile.lowering import pointwise
from torchnnx._compile.lowering.builder import is_native
from torchnnx._compile.schemas import (
    all_arguments,
    declaration_of,
    declared_call,
    name_of,
    signature_of,
)
from torchnnx._kernels.composed.normalization import SOFTMAXES

# What the change saves for each element of an op's images, in copies of that element. A pointwise
# or depthwise layer has channels in its lanes. Other layers stage their input in either format.
CHANNEL_LAYER_GAIN, NORM_GAIN, COPY_GAIN = 0.5, -0.25, -1
FEWEST_CHANNELS = 16
USUAL_SIZE = 32  # in place of one that varies

_FLAG = "channels_last"
_SIGNS = ("leaky_relu_with_signs", "scale_by_signs")
_ANY_FORMAT = ("activation", "slope_of_result", "channel_add", "channel_sum", "cat", *_SIGNS)


def _name(node: Node) -> str:
    return name_of(node.op).removeprefix("torchnnx::")


def _is_image(x: View) -> bool:
    """Whether its two formats differ."""
    has_planes = len(x.sizes) in (4, 5) and x.sizes[1] != 1 and set(x.sizes[2:]) != {1}
    is_broadcast = any(size != 1 and step == 0 for size, step in zip(x.sizes, x.steps, strict=True))
    return has_planes and not is_broadcast and 0 not in x.sizes


def _channels_last(x: View) -> Layout:
    order = (0, *range(2, len(x.sizes)), 1)
    return x.layout.dense(order)


def _data(node: Node) -> int:
    """How many of the first arguments may be images, as opposed to filters."""
    name = _name(node)
    return 2 if name == "conv_filter_grad" else 1 if name.startswith("conv") else len(node.args)


def _read(node: Node) -> list[View]:
    views: list[View] = []
    map_views(node.args[: _data(node)], views.append)
    return [each for each in views if _is_image(each)]


def _made(node: Node) -> list[View]:
    results = () if _name(node) == "conv_filter_grad" else node.results
    return [value.whole() for value in results if _is_image(value.whole())]


def _takes_either(node: Node) -> bool:
    name = _name(node)
    if not name or node.has_effect or not is_native(node) or not (_read(node) or _made(node)):
        return False
    if not all(x.matches(x.layout.dense()) for x in _made(node)):
        return False
    if name in _ANY_FORMAT or name in pointwise.RULES:
        return bool(_made(node)) or name == "channel_sum"
    options = dict(zip(signature_of(node.op).names, node.args, strict=True))
    if not declaration_of(node.op) or options.get(_FLAG) is not False:
        return False
    if "form" in options:
        return (options["start"], options["end"]) == (1, 2) and options["form"] not in SOFTMAXES
    if "inputs" in options:
        return len(options["inputs"]) == len(node.args[0].sizes) - 2
    return options.get("algorithm") != "vendor"


def _signs(node: Node) -> list[Value]:
    """Their bits lie in the order of memory, so all who touch them must agree on the format."""
    if _name(node) not in _SIGNS:
        return []
    return [node.results[1] if node.returns_list else node.args[2].base]


def _regions(graph: Graph) -> list[list[Node]]:
    free = {node for node in graph.nodes if _takes_either(node)}
    pinned = {*graph.inputs, *values_in(graph.outputs)}
    pinned.update([value for node in graph.nodes if node not in free for value in _signs(node)])
    regions: dict[Node, list[Node]] = {}
    first_user: dict[Value, Node] = {}
    for node in graph.nodes:
        if node not in free or not pinned.isdisjoint(_signs(node)):
            continue
        regions[node] = [node]
        for value in [x.base for x in _read(node) + _made(node)] + _signs(node):
            both = regions[node], regions[first_user.setdefault(value, node)]
            if both[0] is not both[1]:
                small, large = sorted(both, key=len)
                large += small
                regions.update(dict.fromkeys(small, large))
    return [region for node, region in regions.items() if region[0] is node]


def _elements(x: View) -> int:
    """Of one sample, since a sample's bits must not depend on its batch."""
    return math.prod([USUAL_SIZE if is_symbolic(size) else size for size in x.sizes[1:]])


def _gain(node: Node) -> float:
    name, images = _name(node), _read(node) + _made(node)
    if name.startswith("normalize"):
        return NORM_GAIN * _elements(images[0])
    channels = [x.sizes[1] for x in images]
    if not name.startswith("conv") or any(is_symbolic(n) or n < FEWEST_CHANNELS for n in channels):
        return 0
    layer = declared_call(node.op, node.args).layer
    is_pointwise = layer.groups == 1 and all(size == 1 for size in layer.window.kernel)
    is_depthwise = all(count == layer.groups for count in channels)
    return CHANNEL_LAYER_GAIN * sum(map(_elements, images)) * (is_pointwise or is_depthwise)


def _pays(region: list[Node], readers: dict[Value, int]) -> bool:
    made = {x.base for node in region for x in _made(node)}
    read = [x for node in region for x in _read(node)]
    inside = collections.Counter([x.base for x in read if x.base in made and x.is_whole()])
    copied = {
        x
        for x in read
        if not (x.base in made and x.is_whole()) and not x.matches(_channels_last(x))
    }
    copied.update([value.whole() for value in made if readers[value] > inside[value]])
    return sum(map(_gain, region)) + COPY_GAIN * sum(map(_elements, copied)) > 0


def _copying(source: View, result: Value) -> Node:
    op = torch.ops.aten.clone.default
    return Node(op, tuple(all_arguments(op, [source], {})), (result,))


def choose_formats(graph: Graph) -> None:
    if not any(
        name_of(node.op).startswith("torchnnx::conv") and _read(node) for node in graph.nodes
    ):
        return
    readers = graph.readers()
    changing = {node for region in _regions(graph) if _pays(region, readers) for node in region}
    twins: dict[View, Value] = {}
    nodes: list[Node] = []

    def twin(x: View) -> View:
        if not _is_image(x):
            return x
        if x not in twins:
            twins[x] = Value(_channels_last(x))
            nodes.append(_copying(x, twins[x]))
        return twins[x].whole()

    for node in graph.nodes:
        if node not in changing:
            nodes.append(node)
            continue
        args: list[Any] = [*map_views(node.args[: _data(node)], twin), *node.args[_data(node) :]]
        if _FLAG in (names := signature_of(node.op).names) and _name(node) != "conv_filter_grad":
            args[names.index(_FLAG)] = True
        made = _made(node)
        twins.update({x: Value(_channels_last(x)) for x in made})
        node.args = tuple(args)
        node.results = tuple([twins.get(value.whole(), value) for value in node.results])
        # The copies that nobody reads are dropped later.
        nodes += [node, *[_copying(twins[x].whole(), x.base) for x in made]]
    graph.nodes = nodes

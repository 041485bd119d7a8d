"""Draws whole programs from the table of ops, and runs each on our ops and on stock's.

A seed fixes a program. It runs first on stock, where the few choices that depend on values are
noted, and then on ours with the same choices.
"""

import contextlib
import math
import random
from dataclasses import replace

import torch
from torch.autograd import grad
from torch.utils.checkpoint import CheckpointError, checkpoint

import torchnnx
from support.helpers import DEVICE
from support.op_cases import CASES, in_reverse_mode, pattern
from support.stock_calls import CALLS, FORMULAS

TOP_LEVEL = [*map(in_reverse_mode, CASES)]
# Both sides are written in stock's words, and `compare` runs ours under `accelerated()`.
SPELLED = [
    replace(call, ours=call.stock, stock=FORMULAS.get(call.name, call.stock)) for call in CALLS
]
_AS_SPELLED = dict(zip(SPELLED, CALLS, strict=True))


def is_elementwise(case):
    return case.shapes == ((2, 3, 4),) and case.name != "glu"


def free_to_change(case, operands):
    """What stock allows. A top-level function may keep an input that stock does not."""
    trained = tuple([each.requires_grad for each in operands])
    trained = trained if any(trained) else (True,) * len(operands)
    own = _AS_SPELLED[case].free_to_change(trained) if case in _AS_SPELLED else {len(operands)}
    return own & case.free_to_change(trained)


class Program:
    def __init__(self, seed, side, choices, cases=TOP_LEVEL):
        self.draw, self.side, self.choices = random.Random(seed), side, choices
        # Layers are drawn as often as all the cases together, so that they meet.
        self.cases = cases, [c for c in cases if not is_elementwise(c) and "inplace" not in c.name]
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.leaves, self.values, self.retained = [], [], []
        self.observed, self.steps = {}, []
        # A reentrant checkpoint allows only one plain `backward()`.
        self.is_reentrant = self.draw.random() < 0.1

    def decide(self, question):
        if self.side == "stock":
            self.choices.append(question())
            return self.choices[-1]
        return self.choices.pop(0)

    def leaf(self, shape):
        shared = [leaf for leaf in self.leaves if leaf.shape == shape]
        if shared and self.draw.random() < 0.5:
            return self.draw.choice(shared)
        self.leaves.append(self.new_leaf(shape, self.draw.random() < 0.8))
        return self.leaves[-1]

    def new_leaf(self, shape, requires_grad):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu")
        return values.to(DEVICE).requires_grad_(requires_grad)

    def shapes_of(self, case):
        return case.shapes

    def earlier(self):
        return self.values[-1] if self.draw.random() < 0.6 else self.draw.choice(self.values)

    def fitted(self, value, shape):
        if value.shape == shape:
            return value
        flat, count = value.flatten(), math.prod(shape)
        if len(flat) >= count:
            return flat[:count].view(shape)
        repeated = flat.repeat(-(-count // len(flat)))[:count].view(shape)
        return repeated * (2 + pattern(repeated)) / 2  # so that no two elements tie

    def tamed(self, value):
        """Away from overflow, and from the kinks and ties that earlier activations lead to."""
        if self.decide(lambda: bool(value.abs().max() > 6)):
            value = 3 * value.sin()
        ordered = torch.cat([value.detach().flatten(), torch.arange(-6.0, 7.0) / 2]).sort()[0]
        if self.decide(lambda: bool(ordered.diff().min() < 1e-7)):
            return value + pattern(value, 0.3) / 7
        return value

    def operand(self, shape, is_first):
        if self.values and self.draw.random() < (0.85 if is_first else 0.2):
            value = self.tamed(self.fitted(self.earlier(), shape))
        else:
            value = self.leaf(shape)
        if self.draw.random() < 0.04:
            with torch.no_grad():  # requires a gradient, but has no edge
                return value.view(shape)
        return value

    def apply_op(self):
        case = self.draw.choice(self.draw.choice(self.cases))
        shapes = self.shapes_of(case)
        if is_elementwise(case) and self.values:
            shapes = [self.values[-1].shape]
        operands = [self.operand(shape, i == 0) for i, shape in enumerate(shapes)]
        function, free = (
            getattr(case, self.side),
            self.decide(lambda: free_to_change(case, operands)),
        )
        context = self.draw.choice(["plain"] * 7 + ["no_grad", "checkpoint", "checkpoint"])
        if context == "checkpoint" and case.name.endswith("_-view"):
            context = "plain"  # stock's checkpoint raises in the second derivative of such a write
        self.steps.append(f"{case.name} ({context})")
        # A checkpoint keeps its inputs. Others may have kept an earlier value, so these are copies.
        changed = [i for i in range(len(shapes)) if i in free and self.draw.random() < 0.3]
        changed = [] if context == "checkpoint" else changed
        operands = [each.clone() if i in changed else each for i, each in enumerate(operands)]
        if context == "checkpoint" and any(each.requires_grad for each in operands):
            result = checkpoint(function, *operands, use_reentrant=self.is_reentrant)
        else:
            with torch.set_grad_enabled(context != "no_grad"):
                result = function(*operands)
        is_changed = self.draw.random() < 0.3 and len(shapes) in free
        # Some of stock's results are views. Under a change, it drops their hooks or crashes.
        is_view = is_changed and self.decide(result._is_view)
        if not is_view:
            self.watch(result)
        for i in changed:
            self.steps.append(f"in input {i}")
            self.change(operands[i])
            self.values.append(operands[i])
        if is_changed and (context == "plain" or not is_view):
            self.change(result)
        if is_changed and not is_view:
            self.watch(result)
        return result

    def change(self, value):
        name = self.draw.choice(["scale", "scale a slice", "relu_", "add_", "add_ to a slice"])
        self.steps.append(name)
        target = value[:1] if "slice" in name else value
        if name.startswith("add_"):
            target.add_(self.leaf(target.shape))
        elif name == "relu_":
            target.relu_()
        else:
            target.mul_(-1.5)

    def apply_stock(self):
        name = self.draw.choice(["sin", "product", "sum", "transpose", "slice", "expand", "detach"])
        self.steps.append(name)
        value = self.earlier()
        if name in ("product", "sum"):
            other = self.fitted(self.draw.choice(self.values), value.shape)
            result = value.sin() * other if name == "product" else value + other
        else:
            result = {
                "sin": lambda: value.sin(),
                "transpose": lambda: value.transpose(0, -1),
                "slice": lambda: value[..., ::2],
                "expand": lambda: value[:1].expand(value.shape),
                "detach": lambda: value.detach(),
            }[name]()
        self.watch(result)
        return result

    def watch(self, value):
        name = self.draw.choice([None] * 6 + ["hook", "scaling hook", "retain_grad"])
        if name is None or not value.requires_grad:
            return
        self.steps.append(name)
        label = f"{name} {len(self.steps)}"

        def hook(gradient):
            if gradient is not None:
                self.observed[label] = self.observed.get(label, 0) + gradient.detach()
                return gradient * 2 if name == "scaling hook" else None

        if name == "retain_grad":
            value.retain_grad()
            self.retained.append(value)
        else:
            value.register_hook(hook)

    def some(self, tensors):
        return [each for each in tensors if self.draw.random() < 0.6] or tensors[-1:]

    def scales(self, tensors):
        """Large arguments would make the next order amplify rounding errors."""
        return self.decide(lambda: [4 + float(each.detach().abs().max()) for each in tensors])

    def loss(self, tensors):
        """Sometimes linear, so that zero derivatives are all that is left."""
        shape = self.draw.choice([torch.sin, torch.sin, torch.atan, lambda each: each])
        pairs = zip(tensors, self.scales(tensors), strict=True)
        return sum((shape(each / scale) * pattern(each)).sum() for each, scale in pairs)

    def goes_on(self, loss):
        return self.decide(lambda: torch.is_tensor(loss) and loss.requires_grad)

    def run(self):
        """Everything that the program lets its author see, by name."""
        self.forward()
        return self.differentiate()

    def forward(self):
        for _ in range(self.draw.randint(1, 7)):
            uses_ours = not self.values or self.draw.random() < 0.7
            self.values.append(self.apply_op() if uses_ours else self.apply_stock())

    def differentiate(self):
        self.observed["result"] = self.values[-1].detach()
        loss = self.loss([self.values[-1], *self.some(self.values)[: self.draw.randint(0, 2)]])
        leaves = [leaf for leaf in self.leaves if leaf.requires_grad]
        for order in range(0 if self.is_reentrant else self.draw.randint(0, 2)):
            if not self.goes_on(loss):
                return self.observed
            inputs = self.some(leaves + [each for each in self.values if each.requires_grad][:2])
            gradients = grad(loss, inputs, create_graph=True, allow_unused=True)
            self.observed.update({f"order {order + 1}, {i}": g for i, g in enumerate(gradients)})
            kept = [each for each in gradients if self.decide(lambda g=each: g is not None)]
            loss = self.loss(kept) + (loss if self.draw.random() < 0.3 else 0)
        if self.goes_on(loss):
            self.finish(loss, leaves)
        return self.observed

    def finish(self, loss, leaves):
        for number in range(1 if self.is_reentrant else self.draw.randint(1, 2)):
            way = (
                "backward"
                if self.is_reentrant
                else self.draw.choice(["backward", "inputs", "grad"])
            )
            self.steps.append(way)
            if way == "grad":
                gradients = grad(loss, self.some(leaves), retain_graph=True, allow_unused=True)
                self.observed.update({f"last {number}, {i}": g for i, g in enumerate(gradients)})
            else:
                loss.backward(
                    inputs=self.some(leaves) if way == "inputs" else None, retain_graph=True
                )
        self.observed.update({f".grad {i}": x.grad for i, x in enumerate(leaves + self.retained)})


def compare(seed, cases=TOP_LEVEL):
    choices = []
    stock, ours = (Program(seed, side, choices, cases) for side in ("stock", "ours"))
    try:
        expected = stock.run()
    except CheckpointError:  # stock fails on a few checkpoints of a view changed in place
        return
    try:
        with torchnnx.accelerated() if cases is SPELLED else contextlib.nullcontext():
            actual = ours.run()
        for name in expected.keys() | actual.keys():
            wanted, got = expected.get(name), actual.get(name)
            assert got is not None or wanted is None, f"{name} is missing"
            if got is not None:  # we may give zeros where stock gives None
                wanted = torch.zeros_like(got) if wanted is None else wanted
                scale = max(1.0, float(wanted.detach().abs().max()))
                torch.testing.assert_close(got, wanted, rtol=0, atol=1e-8 * scale)
    except Exception as error:
        raise AssertionError(f"program {seed}: {', '.join(stock.steps)}") from error

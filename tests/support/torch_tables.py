"""Calls of every differentiable op and module, from the tables that torch tests itself with."""

import copy
import functools

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

LARGEST = 5000  # elements in a sample


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Call(torch.nn.Module):
    """A function of the sample's tensors that require a gradient. The others stay constant."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function, self.operands = function, lambda: (args, kwargs)
        variables = {id(x): x for x in _tensors((args, kwargs)) if x.requires_grad}
        self.ids, self.point, self.kept = [*variables], lambda: [*variables.values()], None

    def forward(self, *point):
        moved = dict(zip(self.ids, point, strict=True))
        args, kwargs = tree_map(lambda x: moved.get(id(x), x), self.operands())
        results = _tensors(self.function(*args, **kwargs))
        return results if self.kept is None else [results[i] for i in self.kept]

    def keep_differentiable_results(self):
        """Some, such as a norm's statistics, say that they have none. Whether any are left."""
        results = self(*[x.clone() for x in self.point()])
        self.kept = [i for i, y in enumerate(results) if y.requires_grad and y.numel()]
        return self.kept and not any(results[i].to_dense().isnan().any() for i in self.kept)


def _op_calls(op, dtype):
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        # These two keep to what is defined, such as a symmetric matrix or a vector's square.
        def function(*args, sample=sample, **kwargs):
            return sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, *args, **kwargs))

        yield Call(function, (sample.input, *sample.args), sample.kwargs)


def _module_calls(info, training):
    for sample in info.module_inputs_func(info, "cpu", torch.float64, True, training):
        if (given := sample.forward_input) is not None:
            made = sample.constructor_input
            module = info.module_cls(*made.args, **copy.deepcopy(made.kwargs))
            yield Call(module.double().train(training), given.args, given.kwargs)


CALLS = {}
for _op in op_db:
    for _dtype, _suffix in ((torch.float64, ""), (torch.complex128, "-complex")):
        if _op.supports_autograd and _dtype in _op.supported_backward_dtypes("cpu"):
            CALLS[_op.full_name + _suffix] = functools.partial(_op_calls, _op, _dtype)
for _info in module_db:
    for _training in (True, False)[: 1 + _info.train_and_eval_differ]:
        _name = _info.name + "-eval" * (not _training)
        CALLS[_name] = functools.partial(_module_calls, _info, _training)


def calls(name, most=None, start=0.5):
    """Pairs of a function and its arguments: all, or `most` that are evenly spread from `start`."""
    torch.manual_seed(0)
    found = [
        (call, call.point())
        for call in CALLS[name]()
        if sum(x.numel() for x in call.point()) <= LARGEST and call.keep_differentiable_results()
    ]
    found = [(f, x) for f, x in found if any(t.numel() for t in (*x, *f.parameters()))]
    if most is None or len(found) <= most:
        return found
    return [found[int((i + start) * len(found) / most)] for i in range(most)]

"""What a program promises its caller, and what each pass leaves of a graph."""

import gc
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.graphs import assert_replays, calls_to_torch, graph_of, parts, program_of
from support.helpers import assert_same_bits, random

import torchnnx
from torchnnx._compile import backends
from torchnnx._compile.checks import Diverged, expect
from torchnnx._compile.plan.planner import MOST_PLANS
from torchnnx.bench import small_steps

pytestmark = pytest.mark.usefixtures("on_cpu")


def kernels(function, *args):
    program = program_of(function, *args)
    assert_replays(function, *args, program=program, is_native=False)
    return parts(program, args)


def test_dead_and_repeated_nodes_go():
    def function(x):
        x.erfc()
        return x.cumsum(0) * x.cumsum(0)

    assert kernels(function, random(5)) == ["aten.cumsum.default", "elementwise(multiply)"]


def test_numbers_that_compare_equal_are_not_merged():
    x = torch.arange(1, 4)
    assert_replays(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), (x * 2) / 3, (x * 2.0) / 3), x)


def test_constants_are_worked_out_once():
    def function(x):
        return x @ torch.eye(5).double().tril().cumsum(0) + torch.zeros_like(x) * torch.ones(5)

    assert "aten" not in "".join(kernels(function, random(3, 5)))


def test_a_vanishing_derivative_takes_its_products_along():
    def function(x, w):
        x = x.detach().requires_grad_()
        y = torchnnx.leaky_relu(torchnnx.conv(x, w))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x, materialize_grads=True)

    assert kernels(function, random(1, 2, 5, 5), random(3, 2, 3, 3)) == ["elementwise(copy)"]


def test_a_written_zero_still_meets_a_nan():
    assert_replays(lambda x: torch.zeros_like(x) * x, torch.tensor([float("inf"), 1.0]))


def test_views_cost_nothing_and_chains_are_one_kernel():
    def function(x, y):
        scaled = x.T[1:].unsqueeze(0).expand(2, -1, -1) * y.view(2, 3, 5)
        return scaled.exp() + 1, scaled.tanh()

    assert kernels(function, random(5, 4), random(30)) == ["elementwise(multiply, exp, add, tanh)"]


def test_a_tensor_that_is_filled_in_parts_is_copied_only_while_it_is_needed():
    def function(x, index):
        table = x * 2
        for row in range(4):
            earlier, table = table, table.select_scatter(x[-row], 0, row)
        return table.index_add(0, index, x), earlier + table.sum(), x.select_scatter(x[0], 0, 1)

    names = kernels(function, random(6, 3), torch.randint(6, (6,)))
    assert names.count("assemble") == 4 + 1 + 2 and names.count("scatter") == 1


def test_a_graph_prints_readably():
    program = program_of(lambda x: ((x.T * 2).tanh() + 1).sum(0), random(3, 4))
    assert str(program).splitlines() == [
        "%0: float64[3, 4] = input",
        "%1: float64[4, 3] = add(tanh(multiply(%0[4 by 1, 3 by 4], 2)), 1)",
        "%2: float64[1, 3] = reduce(sum, %1, (3, 4, 1))",
        "return (%2[3 by 1])",
    ]


@pytest.mark.parametrize("backend", ["native", "inductor"])
def test_results_share_memory_only_where_the_function_has_them_do(backend):
    def function(x):
        y = x * 2
        same = x * 2, x + 0, x.clone(), y.clone(), torch.ones(3), torch.ones(3), torch.arange(3)
        return x[1], y, y.T[1:], *same

    x = random(3, 4, requires_grad=True)
    program = program_of(function, x, backend=backend)
    first, second, expected = program([x]), program([x]), function(x)
    torch.testing.assert_close(first, list(expected), check_stride=True)
    storages = [each.untyped_storage().data_ptr() for each in (x, *first, *second[1:])]
    assert storages[0] == storages[1] and storages[2] == storages[3]
    assert len(set(storages)) == len(storages) - 3
    assert not any(each.requires_grad for each in first)


@pytest.mark.parametrize("backend", ["native", "inductor"])
def test_random_ops_keep_their_order(backend):
    def function(x):
        torch.rand_like(x)
        return torch.rand_like(x) * x - torch.rand_like(x)

    x = random(6)
    program = program_of(function, x, backend=backend)
    torch.manual_seed(1)
    expected = function(x)
    torch.manual_seed(1)
    torch.testing.assert_close(program([x]), [expected])


@pytest.mark.parametrize("backend", ["native", "inductor"])
def test_a_failed_check_stops_what_follows(backend):
    x, index = random(3).abs(), torch.tensor([1])
    graph = graph_of(lambda x, index: (x.sum() > 0, x[index])[1], x, index)
    (branch,) = [node for node in graph.nodes if node.name == "gt"]
    with graph.inserting_after(branch):
        graph.call_function(expect, (branch, True))
    program = backends.build(graph, backend)
    with pytest.raises(Diverged) as raised:
        program([-x, torch.tensor([7])])
    assert (raised.value.ordinal, raised.value.found) == (0, False)
    assert program([x, index]) == [x[1]]


def sized(x, w):
    y = torchnnx.softmax(torchnnx.dense(x, w, None, "tanh"), 0)
    return (y[1:] * y[:-1]).mean(0) / x.shape[0], torch.cat([y, y[: x.shape[0] // 2]])


@pytest.mark.parametrize("backend", ["native", "inductor"])
def test_sizes_may_vary(backend):
    w = random(4, 3)
    program = program_of(sized, random(7, 3), w, sizes_vary=True, backend=backend)
    for rows in (7, 6, 40, 7):
        assert_replays(sized, random(rows, 3), w, program=program, is_native=backend == "native")


def test_sizes_may_depend_on_values():
    def function(x):
        doubled = x * 2
        chosen = doubled[(x[:, 0] > 0).nonzero()[:, 0]]
        return (chosen * chosen).sum(0) + doubled, chosen.exp()

    program = program_of(function, random(9, 3), sizes_vary=True)
    for x in (random(9, 3), random(20, 3), -random(9, 3).abs()):
        assert_replays(function, x, program=program, is_native=False)
    assert calls_to_torch(program, [x]) == ["aten.nonzero.default"]


def test_a_size_that_varies_may_be_broadcast():
    def function(x, y):
        return x[3:] * y, y.index_put((torch.arange(len(y)),), x[3:])

    replayed, y = torchnnx.compile(function, strict=True), random(6, 3)
    for rows in (9, 4, 4, 9):
        x = random(20, 3)[:rows]
        torch.testing.assert_close(replayed(x, y), function(x, y))


def test_complex_and_conjugate_tensors_go_back_to_torch():
    def function(x):
        z = torch.fft.rfft(x, dim=0)
        filled = torch.full_like(z, 2).slice_scatter(z[:1], 0, 0, 1)
        return (z * z.conj() * z).imag, z.conj().imag, torch.zeros_like(z) + filled

    assert_replays(function, random(4, 3), is_native=False)


def test_a_float_input_needs_no_new_plan():
    graph = graph_of(lambda x: x * 2.0, x := random(5))
    first, product, _ = graph.nodes
    with graph.inserting_after(first):
        rate = graph.placeholder("rate")
    rate.meta["val"] = 2.0
    with graph.inserting_before(product):
        product.update_arg(1, graph.call_function(operator.neg, (rate,)))
    program = backends.build(graph, "native")
    for rate in (0.1, 3.0):
        assert_same_bits(program([x, rate])[0], x * -rate)


def test_plans_are_bounded_and_freed_with_the_program():
    w = random(4, 3)
    program = program_of(sized, random(7, 3), w, sizes_vary=True)
    for rows in range(4, 4 + 2 * MOST_PLANS):
        program([random(rows, 3), w])
    planners = [planner for planner, _ in program._planned.planners.values()]
    assert max(planner.cache_info().currsize for planner in planners) == MOST_PLANS
    owned = [weakref.ref(each) for each in (*planners, *program._arenas)]
    gc.disable()
    try:
        del program, planners
        assert [each() for each in owned] == [None] * len(owned)
    finally:
        gc.enable()


def test_the_arena_is_reused_by_lifetime():
    def function(x, w):
        for _ in range(20):
            x = (x @ w).tanh()
        return x

    args = [random(64, 32), random(32, 32)]
    program = program_of(function, *args)
    program(args)
    ((planner, _),) = program._planned.planners.values()
    assert planner().arena_bytes == 2 * args[0].nbytes


def test_threads_may_call_together():
    w, inputs = random(4, 3), [random(500 + i % 5, 3) for i in range(200)]
    program = program_of(sized, inputs[0], w, sizes_vary=True)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: program([x, w]), inputs))
    torch.testing.assert_close(results, [program([x, w]) for x in inputs], rtol=0, atol=0)
    assert len(program._arenas) <= 6


def test_an_input_may_be_unaligned():
    x, w = random(5, 3), random(4, 3)
    mapped = torch.frombuffer(bytearray(1) + w.numpy().tobytes(), dtype=w.dtype, offset=1)
    assert_replays(sized, x, mapped.view(4, 3), program=program_of(sized, x, w))


def test_a_tensor_that_is_too_small_is_refused():
    program = program_of(torch.neg, random(50))
    with pytest.raises(ValueError, match="not the one that was planned for"):
        program([random(49)])


def test_the_callers_modes_have_no_say():
    def function(x):
        return torch.linalg.cross(x @ x, x).cumsum(0) @ x.erfc()

    x = random(3, 3, dtype=torch.float32, requires_grad=True)
    program = program_of(function, x)
    (expected,) = program([x])
    with torch.autocast("cpu"), torchnnx.accelerated(), torch.device("meta"):
        (result,) = program([x])
    assert_same_bits(result, expected)
    assert not result.requires_grad


def test_other_devices_get_torchs_ops():
    x, w = random(7, 3), random(4, 3)
    graph = backends.simplified(graph_of(sized, x, w, sizes_vary=True))
    assert_replays(sized, random(9, 3), w, program=backends.Program(graph), is_native=False)


def test_the_benchmarks_steps_are_replayed_and_run_on_our_kernels_alone(monkeypatch):
    monkeypatch.setattr(small_steps, "_by_jax", lambda *_: {})
    cpu = torch.device("cpu")
    for trial in (small_steps.maml((1, 9, 9, 1), cpu), small_steps.burgers((2, 8, 8, 1), cpu)):
        torch.testing.assert_close(trial.ours(), trial.stock[0]())
        with torch.autograd.profiler.profile() as profile:
            trial.ours()
        names = {event.name for event in profile.function_events}
        assert names <= {"aten::empty_strided", "aten::as_strided", "aten::detach", "detach"}

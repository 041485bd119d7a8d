"""Models of other people's are captured whole."""

import pytest
import torch
from support import critic
from support.compiled import compare, grads, rand, replays
from support.ranks import run_two_ranks
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn


class Packed(nn.LSTM):
    def forward(self, x):
        packed = rnn.pack_padded_sequence(x, torch.tensor([2, 3, 1]), enforce_sorted=False)
        return rnn.pad_packed_sequence(super().forward(packed)[0])[0]


MODELS = {
    "critic": (lambda: critic.make_critic(inplace=True), (2, 6, 6)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
    "GRU": (lambda: nn.GRU(3, 4, batch_first=True), (5, 3)),
    "packed LSTM": (lambda: Packed(2, 3), (3, 2)),
    "traced": (lambda: torch.fx.symbolic_trace(critic.make_critic()), (2, 6, 6)),
    "decoder": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 4, 2), nn.BatchNorm2d(4), nn.PReLU(), nn.Upsample(scale_factor=2)
        ),
        (2, 3, 3),
    ),
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", MODELS)
def test_a_penalty_through_stock_layers(name, where):
    def scenario(wrap):
        make, shape = MODELS[name]
        model = make().double() if where == "inside" else wrap(make().double())

        def step(x):
            model.zero_grad()
            y = model(x.requires_grad_())
            y = y[0] if isinstance(y, tuple) else y
            (slope,) = grad(y.sin().sum(), x, create_graph=True)
            (slope.square().sum() + y.sum()).backward()

        step = wrap(step) if where == "inside" else step
        for rows in (3, 3, 4, 5) if name in ("critic", "decoder") else (3, 3):
            yield step(rand(rows, *shape)), grads(model), model.state_dict()

    compare(scenario)


@replays()
def test_a_float32_lstm_and_a_packed_gru(wrap):
    lstm, gru = wrap(nn.LSTM(2, 3)), nn.GRU(2, 2)
    packed = wrap(lambda x, lengths: gru(rnn.pack_padded_sequence(x, lengths))[1])
    for lengths in ([3, 2], [2, 1]):
        x = torch.randn(3, 2, 2, requires_grad=True)
        yield grad(lstm(x)[0].sum(), x), grad(packed(x, torch.tensor(lengths)).sum(), x)


@replays()
def test_lengths_that_torch_writes_without_an_op(wrap):
    @wrap
    def f(x):
        lengths = rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [4, 2]))[1]
        return lengths, nn.functional.ctc_loss(
            x.log_softmax(-1), torch.tensor([1, 2, 1]), (4, 3), (2, 1)
        )

    for _ in range(2):
        yield f(rand(4, 2, 3))


def test_two_ranks_match_one_process(tmp_path):
    run_two_ranks("compiled_ranks", tmp_path)
    with torch.device("cpu"):
        expected = critic.train(critic.make_critic(), critic.make_images())
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [expected] * 3)

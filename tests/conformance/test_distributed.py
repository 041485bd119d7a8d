import torch
from support import critic
from support.ranks import run_two_ranks


def test_two_ranks_with_a_gradient_penalty_match_one_process(tmp_path):
    run_two_ranks("critic", tmp_path)
    with torch.device("cpu"):
        expected = [
            critic.train(critic.make_critic(), critic.make_images(), penalized)
            for penalized in (True, True, False)
        ]
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)

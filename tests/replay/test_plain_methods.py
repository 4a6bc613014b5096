"""Our methods in a plain loop, and what a stage tells of its rows."""

import pytest
import torch
from support import code_blocks, digit_tasks, fit, on, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, ReplayLoop, Scorecard, Sequential
from cl_replay.models import MLP
from cl_replay.replay import EWC, DERPlusPlus, OnlineReservoir, TaskBalanced


def test_der_on_plain_tensors_is_the_classifiers_loss(npz):
    found, model = [], tiny_model(Concurrent(), objective=DERPlusPlus(0.3, 0.7), backbone=MLP([8]))

    def expect(module, batch, _):
        logits, stored = module.network(batch.x, batch.task), batch.columns.get("stored")
        found.append([DERPlusPlus(0.3, 0.7).loss_of(logits, batch.y, batch.replayed, stored), stored])

    fit(
        model,
        tiny_stream(npz),
        on("on_train_batch_start", expect),
        on("on_train_batch_end", lambda _, out, *__: found[-1].append(out["loss"])),
    )
    assert all(torch.equal(ours, theirs) for ours, _, theirs in found) and found[-1][1].isfinite().any()


def test_the_manuals_first_loop_runs_as_it_is_written():
    exec(code_blocks("integrations.md", "python")[0], names := {})
    assert names["model"](torch.eye(4)).argmax(1).tolist() == [0, 1, 2, 3]


def test_the_manuals_loops_forget_less_than_with_no_method():
    def forgetting(code):
        torch.manual_seed(0)
        (tasks, tests), model = digit_tasks(2), nn.Linear(64, 4)
        names = {
            "model": model,
            "tasks": tasks,
            "optimizer": torch.optim.SGD(model.parameters(), 0.5),
            "epochs": 20,
        }
        exec(code, names)
        return float(cross_entropy(model(tests[0].tensors[0]), tests[0].tensors[1]).detach())

    der, others = (x for x in code_blocks("integrations.md", "python") if "loss_of" in x or "penalty_of" in x)
    without = forgetting(others.replace("ewc.penalty_of(parameters, importances)", "0"))
    assert max(forgetting(der), forgetting(others)) < without


@pytest.mark.parametrize(
    ("strategy", "buffer"), [(Sequential(), TaskBalanced(6)), (Concurrent(), OnlineReservoir(6))]
)
def test_a_row_says_whether_it_is_replayed_and_carries_what_was_recorded_as_it_was_stored(strategy, buffer):
    model = nn.Linear(1, 1)

    def build():
        return ReplayLoop(
            strategy, buffer, model=model, record=lambda x: torch.stack([x, 0 * x + loop.task], 1), seed=0
        )

    loop, rows = build(), []
    for task in range(3):
        state, loop = loop.state_dict(), build()
        loop.load_state_dict(state)
        for stage in loop.stages(torch.arange(10.0) + 10 * task):
            for x, replayed, stored in stage.batches(4):
                rows += replayed.tolist()
                assert stored[~replayed].isneginf().all() and (x[~replayed] // 10 == task).all()
                assert not replayed.any() or stored[replayed].equal(torch.stack([x, x // 10], 1)[replayed])
    assert rows.count(False) == 30 and rows.count(True) > 10


def test_the_fisher_information_of_a_plain_model_is_the_formulas():
    """For a linear softmax, a sample's gradient is (p - y) x."""
    model, x, y = nn.Linear(3, 2, bias=False), torch.randn(9, 3), torch.arange(9) % 2
    answers = ((model(x[n, None]), y[n, None]) for n in range(9))
    found = EWC(fisher="empirical").fisher_of(dict(model.named_parameters()), answers)
    errors = model(x).softmax(1) - torch.eye(2)[y]
    torch.testing.assert_close(found["weight"], errors.square().T @ x.square() / 9)


def test_a_data_sets_own_augmentation_goes_on_in_replay():
    class Noisy(list):
        def __getitem__(self, row):
            return super().__getitem__(row) + torch.rand(()) / 2

    loop = ReplayLoop(Concurrent(), TaskBalanced(2), seed=0)
    list(loop.stages(Noisy([1.0, 2.0])))
    stage = next(loop.stages([9.0]))
    assert stage.new_rows == 1 and stage[1] != stage[1] and {int(stage[1]), int(stage[2])} == {1, 2}
    restored = ReplayLoop(Concurrent(), TaskBalanced(2), seed=0)
    restored.load_state_dict(loop.state_dict(stage_done=False))
    with pytest.warns(UserWarning, match="read_again_from"):
        next(restored.stages([9.0]))


def test_a_scorecard_holds_several_measures_and_need_not_know_the_number_of_tasks():
    loop = ReplayLoop(Concurrent(), TaskBalanced(2), seed=0)
    card = Scorecard(loop, folder="run", measure=["accuracy", "wer"], higher_is_better={"wer": False})
    for scores in ({"accuracy": [0.9], "wer": [2.0]}, {"accuracy": [0.5, 0.7], "wer": [5.0, 1.0]}):
        list(loop.stages([1, 2]))
        logged = card.add(scores)
    assert card.matrices == {"accuracy": [[0.9, None], [0.5, 0.7]], "wer": [[2.0, None], [5.0, 1.0]]}
    assert [logged[key] for key in ("acc", "forgetting", "wer", "wer_forgetting")] == pytest.approx(
        [0.6, 0.4, 3, 3]
    )
    assert card.results()["complete"]

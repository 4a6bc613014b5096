"""`fit_tasks` and `train_tasks` under torchrun. Each process runs this file."""

import os
import socket

import pytest
import torch
from support import LOOPBACK, Digits, digit_tasks, quiet_trainer, results, run_python

from cl_replay import Hybrid, ReplayLoop, Sequential
from cl_replay.integrations import train_tasks
from cl_replay.replay import Distillation, TaskBalanced
from cl_replay.training import fit_tasks


def both(folder, processes):
    """With 8 rows in a step, and stages that fill their batches."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    loops = [
        ReplayLoop(each, TaskBalanced(16), seed=0) for each in (Sequential(), Hybrid(threshold=1.0, max_reviews=1))
    ]
    torch.manual_seed(0)
    module, flags = Digits(), {"max_epochs": 2, "devices": processes}
    fit_tasks(module, loops[0], *digit_tasks(3), lambda _: quiet_trainer(**flags), f"{folder}/fit", 8 // processes)

    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_positions": 5, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    sets = [
        [{"input_ids": x, "labels": x} for x in (10 * task + torch.randint(10, (16, 5))).tolist()]
        for task in range(3)
    ]
    options = {"learning_rate": 0.1, "optim": "sgd", "num_train_epochs": 1, "save_strategy": "no", "use_cpu": True}
    args = TrainingArguments("out", per_device_train_batch_size=8 // processes, report_to="none", seed=0, **options)
    tests = [own[:7] for own in sets]
    card = train_tasks(
        lambda stage: Trainer(model, args, train_dataset=stage),
        loops[1],
        sets,
        tests,
        f"{folder}/train",
        objective=Distillation(),
    )
    kept = [[positions.tolist() for positions in loop.memory.kept] for loop in loops]
    return {"weights": module.state_dict() | model.state_dict(), "kept": kept, "matrix": card.matrix}


@pytest.mark.slow
def test_two_processes_give_the_result_of_one_at_the_same_total_batch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"
    run_python(*launch, __file__, env=LOOPBACK)
    alone, (first, second) = both("one", 1), (torch.load(f"rank-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-5)
    for name in ("fit", "train"):
        one, two = results(f"one/{name}"), results(f"two/{name}")
        assert [plan["stages"] for plan in one["plans"]] == [plan["stages"] for plan in two["plans"]]
        assert two["processes"] == 2 and two["matrix"][-1] == pytest.approx(one["matrix"][-1], rel=1e-4)


if __name__ == "__main__":
    torch.save(both("two", 2), f"rank-{os.environ['RANK']}.pt")

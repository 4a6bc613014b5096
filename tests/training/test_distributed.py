import os
import random
import signal
import socket
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import LOOPBACK, cli, dump, refused, results, run_python, same_weights, start_python, wait_for

from cl_replay.data import TaskStream
from cl_replay.training import Classifier

pytestmark = pytest.mark.counts_flops

needs_sigterm = pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")


@pytest.fixture
def odd(config, npz):
    """Seven test samples a task, and batches that two processes cannot share evenly, down to one sample."""
    arrays = dict(np.load(npz))
    keep = np.arange(42) % 7 < 3 + arrays["y_test"] % 2
    np.savez("odd.npz", **{**arrays, "x_test": arrays["x_test"][keep], "y_test": arrays["y_test"][keep]})
    flags = {"data.source": "odd.npz", "data.class_order": "[0,1,2,3,4,5]", "data.augment": "true"}
    flags |= {"model.buffer": "TaskBalanced", "model.buffer.capacity": 3, "model.learning.batch_size": 15}
    return ["fit", "--config", config, "--model.learning.lr=0.003", *(f"--{k}={v}" for k, v in flags.items())]


@pytest.mark.slow
def test_two_processes_agree_count_each_sample_once_and_resume(odd):
    def run(*flags):
        return run_python("-m", "cl_replay", *odd, "--trainer.devices=2", *flags, env=LOOPBACK)

    out, err = run("--run_dir=whole", *dump("whole"))
    assert (out.count("ACC"), err) == (1, "")
    run("--run_dir=broken", "--trainer.max_steps=10")
    assert not results("broken")["complete"]
    run("--ckpt_path=broken/last.ckpt", *dump("resumed"))
    first, *others = (torch.load(f"{name}-{rank}.pt") for name in ("whole", "resumed") for rank in (0, 1))
    assert [len(plan["stages"]) for plan in first["plans"]] == [1, 2, 2]
    for other in others:
        assert same_weights(first["weights"], other["weights"])
        assert all(map(torch.equal, first["kept"], other["kept"]))
        assert (first["plans"], first["matrix"]) == (other["plans"], other["matrix"])

    model, stream = (
        Classifier.load_from_checkpoint("whole/last.ckpt"),
        TaskStream("odd.npz", 3, class_order=[*range(6)]),
    )
    stream.setup()
    right = [int((model(x, task).argmax(1) == y % 2).sum()) for task, (x, y) in enumerate(stream.test)]
    assert results("whole")["matrix"][-1] == [count / 7 for count in right]
    assert any(0 < count < 7 for count in right)


def test_two_nodes_without_batch_norm_match_one_process(odd):
    flags = [*odd, "--model.backbone.batch_norm=false", "--trainer.accumulate_grad_batches=2"]
    flags += ["--trainer.gradient_clip_val=0.5", "--model.objective=Distillation"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        env = {**LOOPBACK, "MASTER_PORT": str(free.getsockname()[1])}
    command = ["-m", "cl_replay", *flags, "--trainer.num_nodes=2", "--trainer.strategy=ddp", *dump("two")]
    nodes = [start_python(*command, env={**env, "NODE_RANK": str(rank)}) for rank in (0, 1)]
    try:
        cli(*flags, "--run_dir=one", *dump("one"))
        for node in nodes:
            _, err = node.communicate(timeout=120)
            assert node.returncode == 0, err
    finally:
        for node in nodes:
            node.kill()
    torch.testing.assert_close(
        torch.load("two-1.pt")["weights"], torch.load("one-0.pt")["weights"], atol=1e-6, rtol=0
    )
    [folder] = Path("runs").iterdir()
    assert results(folder)["samples_trained"] == results("one")["samples_trained"]


def test_strategies_that_cannot_work_are_refused(config, capsys):
    assert "must be ddp" in refused(capsys, "fit", "--config", config, "--trainer.strategy=ddp_spawn")


def interrupt(flags, count):
    """SIGTERM goes in turn to the first process, the second, both, and the first while they start."""
    rng, last, start_up, waits = random.Random(0), Path("broken/last.ckpt"), 0, []

    def saved():
        return last.exists() and last.stat().st_mtime_ns

    for turn in range(count):
        before, began = saved(), time.monotonic()
        process = start_python(*flags, "--run_dir=broken", *[f"--ckpt_path={last}"] * bool(before), env=LOOPBACK)
        if turn % 4 == 3:
            time.sleep(rng.uniform(0.1, 0.9) * start_up)
        else:
            wait_for(lambda before=before: saved() != before)
            start_up = time.monotonic() - began
            time.sleep(rng.uniform(0, 0.1))
        both = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        for each in [both[:1], both[1:], both, both[:1]][turn % 4]:
            each.send_signal(signal.SIGTERM)
        began = time.monotonic()
        try:
            _, err = process.communicate(timeout=30)  # The second process holds these pipes too.
        finally:
            for each in filter(psutil.Process.is_running, both):
                each.kill()
        waits.append(time.monotonic() - began)
        assert process.returncode == 143 and "Traceback" not in err, err
    print(f"The longest wait was {max(waits):.1f} seconds.")


@needs_sigterm
@pytest.mark.slow
def test_sigterm_to_the_first_process_ends_both(odd):
    interrupt(["-m", "cl_replay", *odd, "--trainer.devices=2", "--model.learning.epochs=1000"], 1)
    assert not results("broken")["complete"]


@needs_sigterm
@pytest.mark.slow
def test_after_twenty_sigterms_the_run_resumes_to_the_unbroken_result(odd):
    flags = ["-m", "cl_replay", *odd, "--trainer.devices=2", "--model.learning.epochs=40"]
    interrupt(flags, 20)
    assert not results("broken")["complete"]
    run_python(*flags, "--ckpt_path=broken/last.ckpt", env=LOOPBACK)
    run_python(*flags, "--run_dir=whole", env=LOOPBACK)
    assert same_weights(*(torch.load(f"{name}/last.ckpt")["state_dict"] for name in ("broken", "whole")))
    assert results("broken")["matrix"] == results("whole")["matrix"]

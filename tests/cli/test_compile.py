"""Compiling leaves a run as it is, bit for bit."""

import csv
from pathlib import Path

import pytest
import torch
from support import cli, results, same_weights

MLP = ["--model.backbone=MLP", "--model.backbone.hidden=[8]", "--model.backbone.dropout=0.2"]


@pytest.fixture
def train(config):
    def run(folder, *flags):
        cli("fit", "--config", config, f"--run_dir={folder}", "--trainer.log_every_n_steps=2", *MLP, *flags)

    return run


def assert_same_run(first, second):
    assert results(first) | {"train_seconds": 0} == results(second) | {"train_seconds": 0}
    one, other = (torch.load(f"{folder}/last.ckpt") for folder in (first, second))
    assert same_weights(one["state_dict"], other["state_dict"]) and one["global_step"] == other["global_step"]
    one, other = (list(csv.DictReader(Path(f"{x}/metrics.csv").read_text().splitlines())) for x in (first, second))
    assert one == other


def test_compile_captures_the_whole_network_once_for_each_mode_and_shape(train, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
    train("compiled", "--compile", "--model.backbone.dropout=0")
    torch.compiler.reset()
    # Of the five stages' ten epochs, only the first batch and the first of another size need a graph.
    assert [sum("linear" in name for name in graph) for graph in graphs] == [2, 2]
    train("eager", "--model.backbone.dropout=0")
    assert_same_run("compiled", "eager")

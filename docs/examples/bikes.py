"""Bike rentals by quarter, from hour.csv of the UCI Bike Sharing data (Fanaee-T and Gama, 2013)."""

import polars as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from cl_replay import Concurrent, ReplayLoop, Scorecard
from cl_replay.replay import TaskBalanced


def train(seed, folder, csv, kept, epochs=30):
    texts = pl.read_csv(csv, infer_schema=False).drop_nulls("dteday").select(pl.all().str.strip_chars())
    day, rows = texts["dteday"].str.to_date().dt, texts.drop("dteday").cast(pl.Float32)
    y = rows["cnt"].to_torch()[:, None]
    columns = rows.select("yr", "hr", "workingday", "weathersit", "temp", "hum", "windspeed")
    x = columns.to_dummies(["hr", "weathersit"]).cast(pl.Float32).to_torch()
    quarter, is_test = (4 * rows["yr"] + day.quarter() - 1).to_torch(), (day.day() % 5 == 0).to_torch()
    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))

    def error(x, y):
        return (100 * model(x) - y).abs().mean()

    loop = ReplayLoop(Concurrent(), TaskBalanced(kept), seed=seed)
    card = Scorecard(loop, 8, folder, {"epochs": epochs}, measure="mae", higher_is_better=False)
    for task in range(8):
        chosen = (quarter == task) & ~is_test
        for stage in loop.stages(TensorDataset(x[chosen], y[chosen])):
            optimizer = torch.optim.Adam(model.parameters())
            for batch in (batch for _ in range(epochs) for batch in stage.batches(64)):
                optimizer.zero_grad()
                error(*batch).backward()
                optimizer.step()
        tests = [(quarter == old) & is_test for old in range(task + 1)]
        card.add(error(x[test], y[test]).item() for test in tests)

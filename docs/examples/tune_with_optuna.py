import optuna
from lightning import Trainer

from cl_replay.data import TaskStream
from cl_replay.models import MLP
from cl_replay.replay import Recipe
from cl_replay.training import Classifier


def accuracy(lr, seed, validation=0.0):
    model = Classifier(backbone=MLP([64]), learning=Recipe(epochs=2, batch_size=16, lr=lr), seed=seed)
    stream = TaskStream("digits", num_tasks=5, scenario="class", validation=validation, seed=seed)
    Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False).fit(model, datamodule=stream)
    return model.metrics()["acc"]


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(lambda trial: accuracy(trial.suggest_float("lr", 1e-4, 0.1, log=True), 1000, validation=0.2), 4)
on_test = accuracy(study.best_params["lr"], seed=0)  # Another seed, and only now the test set.
print(study.best_params, on_test)

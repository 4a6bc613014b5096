from classifier import Digits
from digits import TASKS, TESTS
from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger

from cl_replay import Concurrent, ReplayLoop
from cl_replay.training import fit_tasks

seed_everything(0)
logger = CSVLogger("runs")
options = {"max_epochs": 5, "devices": 1, "logger": logger, "enable_checkpointing": False}
card = fit_tasks(Digits(), ReplayLoop(Concurrent()), TASKS, TESTS, lambda _: Trainer(**options), logger.log_dir)
print(card.metrics())

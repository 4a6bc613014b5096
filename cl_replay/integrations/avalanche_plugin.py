"""Any strategy as a plugin for a stock Avalanche strategy."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins
from avalanche.training.templates.base_sgd import PeriodicEval
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import ConcatDataset, DataLoader, Subset

from cl_replay.common.seeding import generator
from cl_replay.errors import require
from cl_replay.integrations.avalanche_data import Batches, OnlineBatches, TaskData, origin_of
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import TaskHooks
from cl_replay.replay.loop.base import ReplayBase, probe_of
from cl_replay.replay.plan import Strategy
from cl_replay.replay.recipe import Recipe, ReviewRecipe
from cl_replay.replay.recipe.stage_optimizer import StageOptimizer
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.settings.type_checks import checked

# These plugins count or report the experience's own epochs, so they are not called in other stages.
RESTING_IN_EXTRA_STAGES = (
    plugins.LRSchedulerPlugin,
    plugins.EarlyStoppingPlugin,
    plugins.EvaluationPlugin,
    PeriodicEval,
)


class StrategyPlugin(ReplayBase, SupervisedPlugin):
    """Adds any of our replay strategies to an Avalanche strategy, in place of `ReplayPlugin`.

    Avalanche trains each task's first learning stage as its experience, with its own optimizer, epochs and batch
    size. The plugin mixes the replayed samples into those batches, and trains any other stages itself.

    Args:
        strategy: Decides which tasks are trained together, and in what order.
        buffer: Decides which samples are stored.
        review: The optimizer, the epochs and the batch size of review stages.
        mixing: How new and replayed samples share the batches of a learning stage, as in `Recipe`.
        memory_share: The share of each batch that is replayed. It needs `mixing="share"`.
        seed: The seed of the buffer and of the shuffles. The default is the one last given to `torch.manual_seed`.
        retrieval: With an online buffer, a `Uniform` that says how many samples each step replays. By default a
            step replays as many samples as it has new ones.

    Example:
        ```python
        import torch
        from avalanche.benchmarks import nc_benchmark
        from avalanche.training import Naive

        from cl_replay import Sequential
        from cl_replay.integrations import StrategyPlugin

        y = torch.arange(80) % 4
        data = torch.utils.data.TensorDataset(torch.eye(4)[y], y)
        data.targets = y.tolist()
        benchmark = nc_benchmark(data, data, n_experiences=2, task_labels=False)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        learner = Naive(model=model, optimizer=optimizer, train_mb_size=8, plugins=[StrategyPlugin(Sequential())])
        learner.train(benchmark.train_stream)
        ```
    """

    @checked
    def __init__(
        self,
        strategy: Strategy,
        buffer: Buffer = PerClass(),
        review: Recipe = ReviewRecipe(),
        mixing: Literal["union", "repeat", "share"] = "union",
        memory_share: float = 0.5,
        seed: int | None = None,
        retrieval: Retrieval | None = None,
    ) -> None:
        super().__init__(strategy, buffer, seed, retrieval)
        review.check("review")
        require(review.backbone_lr is None, "backbone_lr needs a Classifier, whose backbone we know")
        require(mixing == "share" or memory_share == 0.5, 'memory_share has no effect without mixing="share"')
        require(
            mixing == "union" or not self.memory.buffer.is_online, "an online buffer takes retrieval=, not mixing="
        )
        self.review = review
        self._mixing = Recipe(mixing=mixing, memory_share=memory_share)
        self._tasks: list[TaskData] = []
        self._review_optimizer = StageOptimizer()
        self._main_stage = 0
        """The number of the present task's stage that Avalanche trains."""
        self._shuffles: dict[int, torch.Generator] = {}
        """The generator of each of the present task's stages. It lasts from one piece of a task to the next."""

    def before_training(self, host: Any, **kwargs: Any) -> None:
        require("ffcv_args" not in kwargs, "StrategyPlugin makes its own loaders: leave out ffcv_args")
        require(
            not any(isinstance(other, plugins.ReplayPlugin) for other in host.plugins),
            "StrategyPlugin replaces ReplayPlugin",
        )
        # Ours goes first, so that a plugin which saves the weights after an experience gets the reviewed ones.
        host.plugins = sorted(host.plugins, key=lambda other: other is not self)

    def before_training_exp(self, host: Any, **kwargs: Any) -> None:
        # The experience whose pieces are arriving, if a task is unfinished.
        origin = self._tasks[-1].origin if len(self._tasks) > len(self.memory.kept) else None
        if origin is None:
            self._start_task(host, kwargs)
        elif origin is origin_of(host.experience):
            self._tasks[-1].add(host.experience)
        else:
            self._finish_task(host, kwargs)  # Its last piece was not marked as such.
            self._start_task(host, kwargs)
        host.dataloader = self._loader(host, self._main_stage, kwargs)

    def after_training_exp(self, host: Any, **kwargs: Any) -> None:
        if self._tasks[-1].is_complete:
            self._finish_task(host, kwargs)
            # Avalanche skips its final evaluation if it evaluated after the last epoch. But more stages followed.
            for other in host.plugins:
                if isinstance(other, PeriodicEval) and self._main_stage + 1 < len(self.plans[-1].all_stages):
                    other.do_final = other.eval_every > -1

    def _start_task(self, host: Any, options: dict[str, Any]) -> None:
        numbers = self._class_numbers if self.memory.buffer.needs_labels else None
        self._tasks[len(self.memory.kept) :] = [TaskData(host.experience, numbers)]
        self._shuffles.clear()
        for number, stage in self.learner.stages(self._hooks(host)):
            if not stage.is_review:
                self._main_stage = number  # Avalanche trains this one, and `_finish_task` goes on from it.
                return
            self._train_extra(host, number, options)

    def _finish_task(self, host: Any, options: dict[str, Any]) -> None:
        for number, _ in self.learner.stages(self._hooks(host), done=self._main_stage + 1):
            self._train_extra(host, number, options)

    def _hooks(self, host: Any) -> TaskHooks:
        return TaskHooks(partial(self._plan, host), partial(self._restart, host), partial(self._store, host))

    def _plan(self, host: Any) -> None:
        task = self._tasks[-1]
        # By now Avalanche has grown the new head, which a gradient needs.
        plan = self.learner.plan(task.size, self._probe(host))
        require(
            task.is_complete or any(not (stage.is_review or stage.from_memory) for stage in plan.all_stages),
            f"{type(self.learner.strategy).__name__} trains only once a task is stored: give it whole experiences",
        )

    def _restart(self, host: Any) -> None:
        restart(host.model, self._initial_weights)
        host.optimizer.state.clear()
        self._review_optimizer.forget()

    def _store(self, host: Any) -> None:
        def labels(task: int) -> torch.Tensor:
            whole = torch.tensor(self._tasks[task].labels)
            return whole[self.learner.positions(task, len(whole))]

        self.learner.store(labels(len(self.plans) - 1), self._probe(host), labels)

    def _data(self, task: int, transforms: str) -> Any:
        dataset: Any = ConcatDataset(self._tasks[task].pieces[transforms])
        return Subset(dataset, self.memory.kept[task].tolist()) if task < len(self.memory.kept) else dataset

    def _loader(self, host: Any, number: int, options: dict[str, Any]) -> DataLoader:
        task, stage = self._tasks[-1], self.plans[-1].all_stages[number]
        recipe = self.review if stage.is_review else replace(self._mixing, batch_size=host.train_mb_size)
        rng = self._shuffles.setdefault(number, generator(self.memory.seed, "shuffle", len(self.plans) - 1, number))
        has_new = self.learner.count_rows(stage)[0]
        sampler: Any
        if has_new and self.memory.slots is not None:
            parts: list[Any] = [ConcatDataset(each.pieces["train"]) for each in self._tasks]
            size = len(task.labels)
            first = size - len(host.experience.dataset) if number == self._main_stage else 0
            sampler = OnlineBatches(
                self.learner,
                stage.tasks,
                self.retrieval or Uniform(recipe.batch_size),
                [0, *itertools.accumulate(map(len, parts[:-1]))],
                torch.arange(first, size),
                torch.tensor(task.labels[first:]),
                Batches(recipe, size - first, 0, rng, options),
            )
        else:
            parts = [self._data(source, "train") for source in stage.tasks]
            if has_new and number == self._main_stage:
                parts[0] = host.adapted_dataset  # One piece of an online stream, or what a host has added to.
            new = len(parts[0]) if has_new else 0
            sampler = Batches(recipe, new, sum(map(len, parts)) - new, rng, options)
        workers = options.get("num_workers", 0)
        return DataLoader(
            ConcatDataset(parts),
            batch_sampler=sampler,
            collate_fn=task.collate,
            num_workers=workers,
            persistent_workers=bool(workers and options.get("persistent_workers")),
            pin_memory=bool(options.get("pin_memory")),
        )

    def _train_extra(self, host: Any, number: int, options: dict[str, Any]) -> None:
        """Trains a stage other than the one that Avalanche trains as its experience."""
        with _restoring(host, "optimizer", "dataloader", "plugins", "_stop_training"):
            host._stop_training = False  # Early stopping ends the experience's epochs, not the plan.
            host.dataloader = self._loader(host, number, options)
            host.plugins = [plugin for plugin in host.plugins if not isinstance(plugin, RESTING_IN_EXTRA_STAGES)]
            host.model.train()
            if self.plans[-1].all_stages[number].is_review:
                self._review(host, options)
            else:
                for _ in range(host.train_epochs):
                    host.training_epoch(**options)
        host.model.train()

    def _review(self, host: Any, options: dict[str, Any]) -> None:
        recipe, loader, optimizer = self.review, host.dataloader, self._review_optimizer
        by_name = dict(host.model.named_parameters())
        trained = [each for each in by_name.values() if each.requires_grad]
        optimizer.start(
            "review", recipe, [{"params": trained}], by_name, len(loader), fuse=False, span=range(recipe.epochs)
        )
        host.optimizer = optimizer.optimizer
        norms = torch.nn.ModuleList(layer for layer in host.model.modules() if isinstance(layer, _BatchNorm))
        for _ in range(recipe.epochs):
            losses = []
            # A batch at a time, and no epoch hooks, which would step the user's own scheduler.
            for batch, size in zip(loader, loader.batch_sampler.sizes, strict=True):
                norms.train(recipe.batch_norm == "update" and size > 1)
                host.dataloader = [batch]
                host.training_epoch(**options)
                losses.append(host.loss.detach())
                optimizer.end_step(losses[-1])
            optimizer.end_epoch(float(torch.stack(losses).mean()))

    def _probe(self, host: Any) -> Probe:
        sets = [self._data(task, "eval") for task in range(len(self._tasks))]
        return probe_of(host.model, partial(_loss, host), sets, self._tasks[-1].collate, host.train_mb_size)


def _loss(host: Any, batch: Any) -> torch.Tensor:
    """A batch's loss, as the host's own step computes it."""
    with _restoring(host, "mbatch", "mb_output"):
        host.mbatch = batch
        host._unpack_minibatch()
        host.mb_output = host.forward()
        return host.criterion()


@contextmanager
def _restoring(host: Any, *names: str) -> Iterator[None]:
    """Gives these attributes their values back afterwards."""
    before = {name: getattr(host, name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(host, name, value)

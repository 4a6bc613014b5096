"""Any strategy as a plugin for a stock Avalanche strategy."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import avalanche_forward
from avalanche.training import plugins
from avalanche.training.templates.base_sgd import PeriodicEval
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import ConcatDataset, DataLoader, Subset

from cl_replay.errors import require
from cl_replay.replay.buffers import Buffer, Memory, PerClass
from cl_replay.replay.plan import Context, Plan, Strategy, make_plan
from cl_replay.replay.probe import LastLayerProbe
from cl_replay.replay.recipe import Recipe, ReviewRecipe, step_schedule
from cl_replay.seeding import generator, resolve_seed

# These count or report the epochs of the experience itself.
RESTING_IN_EXTRA_STAGES = (
    plugins.LRSchedulerPlugin,
    plugins.EarlyStoppingPlugin,
    plugins.EvaluationPlugin,
    PeriodicEval,
)
# These take the weights at an experience's end for final.
MUST_COME_LATER = (
    plugins.EWCPlugin,
    plugins.MASPlugin,
    plugins.SynapticIntelligencePlugin,
    plugins.RWalkPlugin,
    plugins.LwFPlugin,
    plugins.LFLPlugin,
)


class StrategyPlugin(SupervisedPlugin):
    """Avalanche trains the plan's first learning stage as its experience; the plugin trains any others.

    Args:
        strategy: Any of our strategies.
        buffer: Any of our buffers.
        review: The recipe for review stages. Learning stages use Avalanche's optimizer, epochs and batch size.
        mixing: How new data and memory share a learning stage.
        memory_share: The part of each batch that is memory, with `mixing="share"`.
        seed: For the buffer and the shuffles. By default the one last given to `torch.manual_seed`.
    """

    def __init__(
        self,
        strategy: Strategy,
        buffer: Buffer = PerClass(),
        review: Recipe = ReviewRecipe(),
        mixing: Literal["union", "repeat", "share"] = "union",
        memory_share: float = 0.5,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        review.check("review")
        self.strategy = strategy
        self.review = review
        self.memory = Memory(buffer, resolve_seed(seed))
        self.plans: list[Plan] = []
        self._mixing = Recipe(mixing=mixing, memory_share=memory_share)
        self._datasets: list[Any] = []
        self._review_state: Any = None

    def before_training(self, host: Any, **kwargs: Any) -> None:
        for other in host.plugins[: host.plugins.index(self)]:
            name = type(other).__name__
            require(
                not isinstance(other, MUST_COME_LATER),
                f"put StrategyPlugin before {name}, so that it sees the reviewed weights",
            )
        require(
            not any(isinstance(other, plugins.ReplayPlugin) for other in host.plugins),
            "StrategyPlugin replaces ReplayPlugin",
        )

    def before_training_exp(self, host: Any, **kwargs: Any) -> None:
        # By now Avalanche has grown the new head, which a gradient needs.
        task = len(self.memory.kept)
        self._datasets[task:] = [host.adapted_dataset]
        sizes = [*self.memory.sizes, len(host.adapted_dataset)]
        context = Context(sizes, self._probe(host, sizes), self.memory.seed, self.plans[:task])
        self.plans[task:] = [make_plan(self.strategy, context)]
        for number in range(self._main_stage):
            self._train_extra(host, number, kwargs)
        host.dataloader = self._loader(host, self._main_stage, kwargs)

    def after_training_exp(self, host: Any, **kwargs: Any) -> None:
        for number in range(self._main_stage + 1, len(self.plans[-1].stages)):
            self._train_extra(host, number, kwargs)
        self.memory.add_task(torch.tensor([int(label) for label in self._datasets[-1].targets]))

    @property
    def _main_stage(self) -> int:
        return next(number for number, stage in enumerate(self.plans[-1].stages) if len(self.plans) - 1 in stage)

    def _data(self, task: int, transforms: str) -> Any:
        dataset = getattr(self._datasets[task], transforms)()
        return Subset(dataset, self.memory.kept[task].tolist()) if task < len(self.memory.kept) else dataset

    def _loader(self, host: Any, number: int, options: dict[str, Any]) -> DataLoader:
        task, plan = len(self.plans) - 1, self.plans[-1]
        old = sorted(set(plan.stages[number]) - {task})
        learns = task in plan.stages[number]
        recipe = replace(self._mixing, batch_size=host.train_mb_size) if learns else self.review
        new, memory = plan.sizes[task] * learns, sum(plan.sizes[source] for source in old)
        return DataLoader(
            ConcatDataset([self._data(source, "train") for source in [task] * learns + old]),
            batch_sampler=_Batches(recipe, new, memory, generator(self.memory.seed, "shuffle", task, number)),
            collate_fn=self._datasets[task].collate_fn,
            num_workers=options.get("num_workers", 0),
        )

    def _train_extra(self, host: Any, number: int, options: dict[str, Any]) -> None:
        own = host.optimizer, host.dataloader, host.plugins
        host.dataloader = self._loader(host, number, options)
        host.plugins = [plugin for plugin in host.plugins if not isinstance(plugin, RESTING_IN_EXTRA_STAGES)]
        host.model.train()
        try:
            if len(self.plans) - 1 in self.plans[-1].stages[number]:
                for _ in range(host.train_epochs):
                    host.training_epoch(**options)
            else:
                self._review(host, options)
        finally:
            host.optimizer, host.dataloader, host.plugins = own
            host.model.train()

    def _review(self, host: Any, options: dict[str, Any]) -> None:
        recipe, loader = self.review, host.dataloader
        trained = {name: value for name, value in host.model.named_parameters() if value.requires_grad}
        host.optimizer = recipe.build_optimizer(trained.values())
        schedule = recipe.build_scheduler(host.optimizer, len(loader))
        for name, (shape, state) in (self._review_state or {}).items():
            if name in trained and trained[name].shape == shape:  # A head that has grown starts afresh.
                host.optimizer.state[trained[name]] = state
        norms = torch.nn.ModuleList(layer for layer in host.model.modules() if isinstance(layer, _BatchNorm))
        for _ in range(recipe.epochs):
            losses = []
            # A batch at a time, and no epoch hooks, which would step the user's own scheduler.
            for batch in loader:
                norms.train(recipe.batch_norm == "update" and len(batch[0]) > 1)
                host.dataloader = [batch]
                host.training_epoch(**options)
                losses.append(host.loss.detach())
                if recipe.scheduler_interval == "step":
                    step_schedule(schedule, losses[-1])
            if recipe.scheduler_interval == "epoch":
                step_schedule(schedule, torch.stack(losses).mean())
        if recipe.keep_optimizer_state:
            self._review_state = {
                name: (value.shape, host.optimizer.state[value]) for name, value in trained.items()
            }

    def _probe(self, host: Any, sizes: list[int]) -> LastLayerProbe:
        def batches(task: int) -> Iterator[tuple[Any, int]]:
            collate = self._datasets[task].collate_fn
            loader = DataLoader(
                self._data(task, "eval"), host.train_mb_size, collate_fn=collate, generator=torch.Generator()
            )
            return (([part.to(host.device) for part in batch], len(batch[0])) for batch in loader)

        def loss(batch: Any) -> torch.Tensor:
            return host._criterion(avalanche_forward(host.model, batch[0], batch[-1]), batch[1])

        return LastLayerProbe(host.model, batches, loss, list(itertools.compress(range(len(sizes)), sizes)))


class _Batches:
    """A new shuffle for each pass."""

    def __init__(self, recipe: Recipe, new: int, memory: int, rng: torch.Generator) -> None:
        self.recipe, self.new, self.memory, self.rng = recipe, new, memory, rng

    def __len__(self) -> int:
        return len(self.recipe.batches(self.new, self.memory, torch.Generator()))

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self.recipe.batches(self.new, self.memory, self.rng))

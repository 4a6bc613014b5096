"""A picture of what each task's training samples look like."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torchvision.utils import make_grid

from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require


def draw_sheet(stream: TaskStream, path: Path, columns: int = 10) -> None:
    """Saves a picture with a row of training samples for each task.

    A corrupted task gets a second row, which shows the same samples with their corruptions.
    """
    source, rows = stream.read(), []
    tasks = stream.divide(source)
    by_class = [torch.cat(task.by_class(source.y)) for task in tasks]
    shown = [own[torch.linspace(0, len(own) - 1, columns).long()] for own in by_class]
    labels = list(range(len(source.classes)))
    for number, samples in enumerate(stream.samples(source, tasks, shown)):
        require(samples.x.ndim == 4, "a sheet needs images, and this stream holds feature vectors")
        rows.append((f"task {number}", samples.x[:]))
        if chain := stream.preparation.chains.get(number):
            title = "\n".join([f"task {number} with", *(f"{step.name}:{step.strength:g}" for step in chain)])
            rows.append((title, stream.preparation.finished(samples, number, labels, is_test=False).x))
    figure = Figure(figsize=(0.8 * columns + 1.8, 0.85 * len(rows)), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        scale = (0, 255) if images.dtype == torch.uint8 else None
        grid = make_grid(images[:, :3].float(), columns, 1, normalize=True, value_range=scale, pad_value=1)
        axes.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
        axes.set_ylabel(title, rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, bbox_inches="tight")

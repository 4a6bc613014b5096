"""Online EWC on Permuted MNIST as a plain loop, in Mammoth's form and with none of our training code."""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay.data import TaskStream


def fisher_of(network: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
    """In a linear layer, a sample's gradient is the outer product of its input and its output's gradient."""
    inputs, outputs = [], []
    for layer in network:
        before, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            inputs.append(before.detach())
            outputs.append(x)
    losses, parts = cross_entropy(x, y, reduction="none"), []
    for before, gradient in zip(inputs, torch.autograd.grad(losses.sum(), outputs), strict=True):
        squares = (-losses.detach()).exp()[:, None] * gradient.square() / len(y)
        parts += [squares.T @ before.square(), squares.sum(0)]
    return parts


def accuracy(weight: float, seed: int) -> float:
    (x, y), (x_test, y_test) = TaskStream("mnist").read().halves()
    train, test = (each.flatten(1) / 255 for each in (x, x_test))
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    for layer in network[::2]:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    orders, parameters = [torch.randperm(784) for _ in range(20)], list(network.parameters())
    fishers = anchors = [torch.zeros_like(each) for each in parameters]
    for order in orders:
        x = train[:, order]
        for rows in torch.randperm(len(y)).split(128):
            gradients = torch.autograd.grad(cross_entropy(network(x[rows]), y[rows]), parameters)
            for own, gradient, fisher, anchor in zip(parameters, gradients, fishers, anchors, strict=True):
                own.data -= 0.1 * (gradient + 2 * weight * fisher * (own.data - anchor))
        fishers = [old + new for old, new in zip(fishers, fisher_of(network, x, y), strict=True)]
        anchors = [each.detach().clone() for each in parameters]
    return sum((network(test[:, order]).argmax(1) == y_test).float().mean().item() for order in orders) / len(
        orders
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=float, nargs="+", help="Mammoth's lambda")
    parser.add_argument("--seed", type=int, default=1000)
    args = parser.parse_args()
    for weight in args.weights:
        print(f"lambda {weight:g}: ACC {100 * accuracy(weight, args.seed):.2f}", flush=True)

"""A model and data for the scripts beside it. Each call of the model has a fixed cost."""

import time

import torch


class Net(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)


ROWS = torch.randn(384, 8, generator=torch.Generator().manual_seed(1))


def loss_of(model, x):
    return (model(x) - x[:, :1]).square().mean()

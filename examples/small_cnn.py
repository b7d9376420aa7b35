"""A small CNN on 8 x 8 digits. The last bias is personal: it learns the client's class distribution."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, dirichlet, simulate


class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        # GroupNorm, because BatchNorm's running statistics never reach the global model.
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.MaxPool2d(2))
        self.head = nn.Linear(8 * 3 * 3, 10)

    def forward(self, images):
        return self.head(self.body(images).flatten(1))


digits = load_digits()
task = Task(
    model=SmallCNN,
    loss=nn.CrossEntropyLoss(),
    data=TensorDataset(torch.tensor(digits.images / 8 - 0.5).unsqueeze(1), torch.tensor(digits.target)),
    partition=dirichlet(0.5),
    personal=("head.bias",),
)

if __name__ == "__main__":
    result = simulate(task, clients=300, epsilon=8)
    print(f"global {result.global_accuracy:.1%}, personal {result.personal_accuracy:.1%}")
    print(f"{result.clipped_share:.0%} of updates clipped, signal to noise {result.signal_to_noise:.2f}")

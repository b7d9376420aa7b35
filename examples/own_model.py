import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, dirichlet, simulate

pixels, labels = load_digits(return_X_y=True)
task = Task(
    model=lambda: nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)),
    loss=nn.CrossEntropyLoss(),
    data=TensorDataset(torch.tensor(pixels / 8 - 0.5), torch.tensor(labels)),
    partition=dirichlet(0.5),  # each client has its own mix of classes
)

if __name__ == "__main__":
    result = simulate(task, clients=300, rounds=40, epsilon=8)
    print(f"global {result.global_accuracy:.1%}, personal {result.personal_accuracy:.1%}")
    print(f"each client alone {result.local_only_accuracy:.1%}")

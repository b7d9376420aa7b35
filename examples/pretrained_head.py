"""A linear head on a frozen ResNet-50 (He et al., 2015). Needs `pip install transformers`, and 103 MB.

The backbone is the task's `features`, so it runs once on each sample, and only the head is trained and transmitted.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import interpolate, layer_norm
from torch.utils.data import TensorDataset
from transformers import ResNetModel

from shufflefl_mq import Task, dirichlet, simulate

backbone = ResNetModel.from_pretrained("microsoft/resnet-50").eval()
del backbone.encoder.stages[1:]  # Small images do not need the deeper stages.


def extract_features(images):
    rgb_images = interpolate(images.float() / 4 - 2, size=16, mode="bilinear").expand(-1, 3, -1, -1)
    feature_maps = backbone(rgb_images).last_hidden_state
    return layer_norm(feature_maps, feature_maps.shape[2:]).flatten(1)


digits = load_digits()
task = Task(
    model=lambda: nn.Linear(256 * 4 * 4, 10),
    loss=nn.CrossEntropyLoss(),
    features=extract_features,
    data=TensorDataset(torch.tensor(digits.images).unsqueeze(1), torch.tensor(digits.target)),
    partition=dirichlet(0.5),
)

if __name__ == "__main__":
    result = simulate(task, clients=300, epsilon=8)
    print(f"global {result.global_accuracy:.1%}, personal {result.personal_accuracy:.1%}")

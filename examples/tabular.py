"""Regression on a table, with one client for each person.

The data are the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani (2004).
"""

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, by_user, simulate

# Public constants. Means and standard deviations computed from the table would leak outside the privacy budget.
# The columns: age, sex, BMI, blood pressure, cholesterol, LDL, HDL, their ratio, log triglycerides, glucose.
CENTRE = torch.tensor([50, 1.5, 25, 95, 200, 120, 50, 4, 4.7, 90])
SCALE = torch.tensor([15, 0.5, 5, 15, 40, 30, 15, 1.5, 0.5, 10])
TRAINING_ROW_COUNT = 350

records, progression = map(torch.tensor, load_diabetes(return_X_y=True, scaled=False))
progression = (progression - 150) / 100
task = Task(
    model=lambda: nn.Linear(10, 1),
    loss=nn.MSELoss(),
    features=lambda batch: (batch - CENTRE) / SCALE,
    data=TensorDataset(records[:TRAINING_ROW_COUNT], progression[:TRAINING_ROW_COUNT]),
    test=TensorDataset(records[TRAINING_ROW_COUNT:], progression[TRAINING_ROW_COUNT:]),
    partition=by_user([f"patient {row}" for row in range(TRAINING_ROW_COUNT)]),  # the owner of each row
)

if __name__ == "__main__":
    result = simulate(task, epsilon=4)
    print(f"global R2 {result.global_accuracy:.2f} on other patients")

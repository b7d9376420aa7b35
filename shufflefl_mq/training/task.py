"""The definition of a user's learning task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from torch import Tensor, nn
from torch.utils.data import Dataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.training.data.partition import Partition, iid

MetricName = Literal["accuracy", "auc", "r2", "loss", "perplexity"]
type Metric = MetricName | Callable[..., Any]
METRIC_NAMES: tuple[str, ...] = get_args(MetricName)

type DataSource = Dataset[Any] | Callable[[], Dataset[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A model, its loss and, for a simulation, its data.

    Args:
        model: A function that builds the module. Parameters with `requires_grad` off are frozen and never sent.
        loss: The mean loss of a batch, from `(outputs, targets)`.
        data: All clients' samples, or a function that loads them. Only a simulation reads it. A sample is
            `(input, target)`, or a dict with "labels". The model gets a tuple as arguments, and a dict as keywords.
        test: Samples to score on. Without them a simulation holds out a fifth of `data`.
        partition: How a simulation divides `data` among clients: `iid()`, `dirichlet(alpha)` or `by_user(ids)`.
        personal: Names of layers or parameters that each client trains for itself and never sends.
        features: A fixed transform of a batch of inputs, applied once. It must use no statistic of private data.
        collate: Makes a batch from a list of samples, as for a `DataLoader`. Samples of different lengths need it.
        load: Reads one client's samples from the path given to `client --data`. The default reads a `.npz` file.
        metric: "accuracy", "auc", "r2", "loss", "perplexity", a function of `(outputs, targets)`, one of
            scikit-learn's, or a list of these. The default is "accuracy" for a loss over classes, "r2" for one
            over numbers, and otherwise "loss". The loss is always reported too.
        defaults: Part of a run file. The user's run file and flags override it.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    data: DataSource | None = None
    test: DataSource | None = None
    partition: Partition = field(default_factory=iid)
    personal: tuple[str, ...] = ()
    features: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    load: Callable[[Path], Dataset[Any]] | None = None
    metric: Metric | Sequence[Metric] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_factory = callable(self.model) and not isinstance(self.model, nn.Module)
        is_loss = callable(self.loss) and not isinstance(self.loss, type)
        are_metrics = all(metric in METRIC_NAMES or callable(metric) for metric in self.metrics)
        choices = ", ".join(map(repr, METRIC_NAMES))
        rules = {
            "model must be a function that builds the module, such as `lambda: Net()`, not the module": is_factory,
            "loss must be a function of (outputs, targets), such as `nn.CrossEntropyLoss()`": is_loss,
            "partition must be iid(), dirichlet(alpha) or by_user(ids)": hasattr(self.partition, "partition_samples"),
            "features must be a function of a batch": self.features is None or callable(self.features),
            "load must be a function of a path": self.load is None or callable(self.load),
            "collate must be a function of a list of samples": self.collate is None or callable(self.collate),
            f"metric must be {choices}, a function of (outputs, targets), or a list of them": are_metrics,
            "defaults must be a mapping with the structure of a run file": isinstance(self.defaults, Mapping),
        }
        if errors := [f"Task: {rule}" for rule, is_valid in rules.items() if not is_valid]:
            raise UserError("\n".join(errors))
        names = (self.personal,) if isinstance(self.personal, str) else tuple(self.personal)
        object.__setattr__(self, "personal", names)

    def bind_table(self, table: Table | None) -> Self:
        """Return this task with the encoding of `table`. Only a table's task has one.

        Args:
            table: The description in a run or a model file.
        """
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The distinct `metrics` that are names, which a private evaluation can estimate."""
        return tuple(dict.fromkeys(metric for metric in self.metrics if isinstance(metric, str)))

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """`metric` as a tuple, which is empty if the default applies."""
        metric: Any = self.metric
        return tuple(metric) if isinstance(metric, list | tuple) else () if metric is None else (metric,)

"""Mean scores by site for a table's run file, beside scikit-learn's logistic regression on the same rows."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from shufflefl_mq import simulate
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.simulation.site_results import create_task_population
from shufflefl_mq.tabular.encoding import TableEncoder
from shufflefl_mq.tasks.experiment import Experiment

COLUMNS = ["Pooled", "Global", "Site", "Site alone", "Site alone, scikit-learn"]


def get_arrays(subset, encoder):
    inputs, targets = (tensor[subset.indices] for tensor in subset.dataset.tensors)
    return (encoder.encode_rows(inputs) if encoder.is_deferred else inputs).numpy(), targets.numpy()


def compute_auc(model, site, encoder) -> float:
    inputs, targets = get_arrays(site.held_out_dataset, encoder)
    return roc_auc_score(targets, model.decision_function(inputs), sample_weight=site.owners.weights)


def run_trial(config: Path, seed: int) -> np.ndarray:
    """Return the AUCs, with a row for each site and a column for each of `COLUMNS`."""
    task = Experiment.from_settings(UserSettings(config)).task.bind_table(None)  # Scales numbers by their ranges.
    encoder, sites = TableEncoder(task.table), create_task_population(task, None, seed=seed).sites.values()
    site_arrays = [get_arrays(site.training_dataset, encoder) for site in sites]
    pooled = LogisticRegression(max_iter=1000).fit(*map(np.concatenate, zip(*site_arrays, strict=True)))
    results = simulate(config=config, seed=seed).sites
    return np.array(
        [
            [
                compute_auc(pooled, site, encoder),
                result.global_accuracy,
                result.site_accuracy,
                result.local_only_accuracy,
                compute_auc(LogisticRegression(max_iter=1000).fit(*training_arrays), site, encoder),
            ]
            for site, training_arrays, result in zip(sites, site_arrays, results, strict=True)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sites", description=__doc__)
    parser.add_argument("config", type=Path, help="a run file whose table has sites and a target of two values")
    parser.add_argument("--runs", type=int, default=5, help="the number of seeds, each with different held-out rows")
    options = parser.parse_args()
    print(f"| Seed | {' | '.join(COLUMNS)} | Minimum gain of a site model |\n|{'---|' * (len(COLUMNS) + 2)}")

    def print_scores(label: object, scores: np.ndarray) -> None:
        means = " | ".join(f"{mean:.4f}" for mean in scores.mean(0))
        print(f"| {label} | {means} | {(scores[:, 2] - scores[:, 1]).min():+.4f} |", flush=True)

    trials = []
    for seed in range(options.runs):
        trials.append(run_trial(options.config, seed))
        print_scores(seed, trials[-1])
    print_scores("Mean", np.mean(trials, 0))


if __name__ == "__main__":
    main()

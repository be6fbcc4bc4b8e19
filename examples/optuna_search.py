"""An Optuna search that stops bad trials early, and gives each free GPU a new one.

    charm-gpusched run optuna_search.py [TRIALS]
    charm-gpusched status    # meanwhile: each GPU's trial, and its accuracy so far
    charm-gpusched report    # afterwards: the trials' curves, parameters and results

Needs optuna, scikit-learn and torch. The data is scikit-learn's copy of the UCI handwritten digits
(E. Alpaydin and C. Kaynak).
"""

from functools import partial

import optuna
import torch
from charm4py import charm
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from charm_gpusched import as_completed, context, pool

EPOCHS = 20


def train(width, learning_rate):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = (torch.tensor(array).to(device) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    batches = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=64, shuffle=True)

    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for epoch in range(1, EPOCHS + 1):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        accuracy = (model(images[:300]).argmax(dim=1) == labels[:300]).float().mean()
        if context().report(step=epoch, accuracy=accuracy):  # should_stop has said so
            break
    return {"accuracy": accuracy.item(), "epochs": epoch}


def should_stop(trial, report):
    """Runs beside main(), where the study is."""
    trial.report(report.metrics["accuracy"], report.step)
    return trial.should_prune()


def main(args):
    budget = int(args[1]) if args[1:] else 20
    sampler = optuna.samplers.TPESampler(seed=1)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    trials, epochs_run = {}, 0

    def start_trial():
        # The trial stays here, and only its parameters travel. A task would get a copy of it,
        # and what it suggested or reported would never reach this study.
        trial = study.ask()
        trial.suggest_int("width", 32, 256, log=True)
        trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
        future = pool.apply_async(train, (), trial.params, on_report=partial(should_stop, trial))
        trials[future] = trial
        return future

    # One trial for each worker and no more, so that each new one learns from all that have ended.
    running = as_completed(start_trial() for _ in range(min(pool.size, budget)))
    for future in running:
        trial, result = trials[future], future.get()
        accuracy, epochs = result["accuracy"], result["epochs"]
        if epochs < EPOCHS:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, accuracy)
        epochs_run += epochs
        place = f"{future.host}, GPUs {future.gpu_ids}"
        print(f"trial {trial.number}: accuracy {accuracy:.3f} after {epochs} epochs on {place}")
        if len(trials) < budget:
            running.add(start_trial())

    print(f"best: accuracy {study.best_value:.3f} with {study.best_params}")
    print(f"trained for {epochs_run} epochs, against {budget * EPOCHS} without pruning")
    charm.exit()


charm.start(main)

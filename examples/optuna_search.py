"""An Optuna search in which a GPU takes a new trial as soon as it has finished one.

    charm-gpusched run optuna_search.py [TRIALS]

Needs optuna, scikit-learn and torch. The data is scikit-learn's copy of the UCI handwritten digits
(E. Alpaydin and C. Kaynak).
"""

import optuna
import torch
from charm4py import charm
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from charm_gpusched import as_completed, pool


def train(width, learning_rate):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    batches = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=64, shuffle=True)

    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for _ in range(5):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()

    guesses = model(images[:300].to(device)).argmax(dim=1).cpu()
    return (guesses == labels[:300]).float().mean().item()


def main(args):
    budget = int(args[1]) if args[1:] else 20
    study = optuna.create_study(direction="maximize")
    trials = {}

    def start_trial():
        trial = study.ask()
        width = trial.suggest_int("width", 32, 256, log=True)
        learning_rate = trial.suggest_float("learning_rate", 3e-3, 3e-2, log=True)
        future = pool.apply_async(train, (width, learning_rate))
        trials[future] = trial
        return future

    # One trial for each worker and no more, so that each new one learns from all that have ended.
    running = as_completed(start_trial() for _ in range(min(pool.size, budget)))
    for future in running:
        trial, accuracy = trials[future], future.get()
        study.tell(trial, accuracy)
        place = f"{future.host}, GPUs {future.gpu_ids}"
        print(f"trial {trial.number}: accuracy {accuracy:.3f} on {place}")
        if len(trials) < budget:
            running.add(start_trial())

    print(f"best: accuracy {study.best_value:.3f} with {study.best_params}")
    charm.exit()


charm.start(main)

"""A PyTorch sweep over learning rates and seeds, as one writes it for a single GPU."""

import argparse
import itertools
import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("high")
torch.backends.cuda.matmul.allow_tf32 = True


def set_seed(seed):
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def seed_worker(_):
    np.random.seed(torch.initial_seed() % 2**32)


class Blobs(Dataset):
    def __init__(self, size):
        self.labels = torch.randint(3, (size,))
        self.points = torch.randn(size, 8) + self.labels[:, None]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = np.random.normal(0, 0.1) + random.gauss(0, 0.1)
        return self.points[index] + noise, self.labels[index]


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3))


set_seed(0)
train_set, test_set = random_split(Blobs(160), [128, 32])
train_loader = DataLoader(train_set, 16, shuffle=True, num_workers=2, worker_init_fn=seed_worker)
test_loader = DataLoader(test_set, 32)


def train(config):
    rate, seed = config
    set_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, criterion = Net().to(device), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(args.epochs):
        for points, labels in train_loader:
            optimizer.zero_grad()
            criterion(model(points.to(device)), labels.to(device)).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        return sum(criterion(model(x.to(device)), y.to(device)).item() for x, y in test_loader)


if __name__ == "__main__":
    configs = list(itertools.product([0.1, 0.01, 0.001], [1, 2]))
    losses = [train(config) for config in configs]
    for config, loss in zip(configs, losses, strict=True):
        print("=", *config, loss)

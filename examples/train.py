"""An ordinary training script, for cli_sweep.py to run. It fits a small network to a sine.

    python train.py --learning-rate 0.01

Its last line of output is the result, as JSON.
"""

import argparse
import json

import torch
from torch import nn

parser = argparse.ArgumentParser(description="Fit a small network to a sine.")
parser.add_argument("--learning-rate", type=float, default=0.01)
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = torch.linspace(-3, 3, 256, device=device).unsqueeze(1)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
for _ in range(options.steps):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), inputs.sin())
    loss.backward()
    optimizer.step()
print(json.dumps({"loss": loss.item(), "device": device}))

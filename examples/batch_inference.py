"""Classify many inputs, with the model loaded once on each GPU and the data sent once to each host.

    charm-gpusched run batch_inference.py

Needs torch.
"""

from functools import partial

import numpy as np
import torch
from charm4py import charm

from charm_gpusched import context, pool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES, FEATURES, SAMPLES, BATCH = 10, 64, 100_000, 5_000


def load_model(weights):
    model = torch.nn.Linear(FEATURES, CLASSES, bias=False)
    model.load_state_dict(weights)
    print(f"model loaded on {DEVICE}")
    return model.to(DEVICE).eval()


@torch.inference_mode()
def classify(samples, rows):
    model = context().state
    return model(torch.tensor(samples[rows], device=DEVICE)).argmax(dim=1).cpu().numpy()


def main(args):
    # In place of your files: noisy copies of ten patterns, and weights that match the patterns.
    random = np.random.default_rng(0)
    patterns = random.choice(np.float32([-1, 1]), (CLASSES, FEATURES))
    labels = random.integers(CLASSES, size=SAMPLES)
    samples = patterns[labels] + 2 * random.standard_normal((SAMPLES, FEATURES), np.float32)
    weights = {"weight": torch.from_numpy(patterns)}

    batches = [slice(start, start + BATCH) for start in range(0, SAMPLES, BATCH)]
    answers = pool.map(
        partial(classify, pool.put(samples)), batches, initializer=load_model, initargs=(weights,)
    )
    guesses = np.concatenate(answers)
    print(f"{len(guesses)} samples, accuracy {np.mean(guesses == labels):.3f}")
    charm.exit()


charm.start(main)

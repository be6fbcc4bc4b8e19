"""Embeds sentences into a file, with a model that is loaded when it is first needed."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 4
SENTENCES = [
    f"The {animal} {action}."
    for animal in ("cat", "old dog", "goldfish", "heron by the river")
    for action in ("sleeps", "waits for its dinner", "is gone")
]

torch.set_grad_enabled(False)
model = tokenizer = None


def get_model():
    global model, tokenizer
    if model is None:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        model = AutoModel.from_pretrained(NAME, num_hidden_layers=layers)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
    return model, tokenizer


def embed(start):
    model, tokenizer = get_model()
    batch = tokenizer(SENTENCES[start : start + BATCH], padding=True, return_tensors="pt")
    mask = batch.to(model.device)["attention_mask"].unsqueeze(-1)
    means = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    vectors[start : start + BATCH] = torch.nn.functional.normalize(means).cpu().numpy()


for layers in 6, 3:
    model = None
    vectors = np.lib.format.open_memmap(f"{layers}.npy", "w+", "float32", (len(SENTENCES), 384))
    list(map(embed, range(0, len(SENTENCES), BATCH)))
    vectors.flush()
    for row in np.load(f"{layers}.npy"):
        print("=", *row, flush=True)

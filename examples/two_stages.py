"""Answer questions in two stages: one model finds likely passages, and another picks the best.

    python two_stages.py [QUESTION...]

Needs torch and transformers, and downloads two models of 90 MB. The first stage's results flow into
the second as they come. The pool divides the GPUs between the two, and each model stays loaded.
"""

import sys

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from charm_gpusched import context, pool

RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = [
    "Jupiter is the largest planet of the solar system.",
    "Mercury is the planet that is closest to the Sun.",
    "Mercury is the only common metal that is liquid at room temperature.",
    "Water boils at 100 degrees Celsius at sea level.",
    "Water freezes at 0 degrees Celsius.",
    "Bees make honey from the nectar of flowers.",
    "The Nile flows north into the Mediterranean Sea.",
    "Plants turn light into sugar by photosynthesis.",
]
QUESTIONS = [
    "Which planet is the biggest?",
    "Which metal is not solid?",
    "How hot must water be to boil?",
    "Where does honey come from?",
]


def load(kind, name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"loading {name}")
    return AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).to(device)


@torch.inference_mode()
def embed(tokenizer, model, texts):
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
    words = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(words.sum(dim=1))


def load_retriever():
    tokenizer, model = load(AutoModel, RETRIEVER)
    return tokenizer, model, embed(tokenizer, model, PASSAGES)


def load_reranker():
    return load(AutoModelForSequenceClassification, RERANKER)


def retrieve(question):
    tokenizer, model, index = context().state
    nearest = (index @ embed(tokenizer, model, [question])[0]).topk(3).indices
    return question, [PASSAGES[row] for row in nearest.tolist()]


@torch.inference_mode()
def rerank(found):
    (question, passages), (tokenizer, model) = found, context().state
    pairs = [(question, passage) for passage in passages]
    tokens = tokenizer(pairs, padding=True, truncation=True, return_tensors="pt").to(model.device)
    return question, passages[int(model(**tokens).logits.argmax())]


if __name__ == "__main__":
    candidates = pool.imap(retrieve, sys.argv[1:] or QUESTIONS, initializer=load_retriever)
    for question, answer in pool.imap(rerank, candidates, initializer=load_reranker):
        print(question, answer)

"""A scikit-learn search over a pipeline with a step and a score of the script's own."""

import numpy as np
import sklearn
from scipy.stats import loguniform
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.datasets import load_wine
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import ParameterSampler, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

sklearn.set_config(transform_output="pandas")
np.random.seed(0)
LIMIT = 3.0


class Clip(TransformerMixin, BaseEstimator):
    def fit(self, table, labels=None):
        return self

    def transform(self, table):
        return table.drop(columns="ash").clip(-LIMIT, LIMIT)


def score(estimator, table, labels):
    return -log_loss(labels, estimator.predict_proba(table))


table, labels = load_wine(return_X_y=True, as_frame=True)
classifier = SGDClassifier(loss="log_loss", random_state=1)
pipeline = make_pipeline(StandardScaler(), Clip(), classifier)
folds = StratifiedKFold(3, shuffle=True, random_state=0)


def evaluate(parameters):
    model = clone(pipeline).set_params(**parameters)
    return cross_val_score(model, table, labels, scoring=score, cv=folds, error_score="raise")


for LIMIT in 3.0, 0.5:  # noqa: B007
    candidates = list(ParameterSampler({"sgdclassifier__alpha": loguniform(1e-3, 1)}, 4))
    scores = list(map(evaluate, candidates))
    print("=", *np.mean(scores, axis=1))

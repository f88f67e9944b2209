"""Tables from a known model, with the quirks of real ones, and what pooled peers make of them."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from support.tree_jobs import job_for, simulated

import unskew

TASKS = ("classification", "regression", "survival", "multi-label")
MODELS = ("linear", "mlp", "trees")
QUIRKS = (
    "long tail",
    "outliers",
    "ties",
    "rare gaps",
    "many categories",
    "repeated patients",
    "unequal sites",
)
YEAR = 2  # at which survival is compared

_KEYS = {
    "classification": {"label": "y"},
    "regression": {"label": "y", "task": "regression"},
    "survival": {"label": "y", "time": "time"},
    "multi-label": {"label": ["y", "z"]},
}


@dataclass(frozen=True)
class Drawn:
    task: str
    quirks: tuple[str, ...]
    seed: int = 0
    rows: int = 2400

    @classmethod
    def at_random(cls, seed):
        rng = np.random.default_rng([seed, 1])
        quirks = tuple(quirk for quirk in QUIRKS if rng.random() < 0.35)
        return cls(TASKS[seed % len(TASKS)], quirks, seed, int(rng.choice([1500, 3000])))

    @cached_property
    def _effects(self):
        return np.random.default_rng([self.seed, 2]).normal(
            0, 0.4, 150 if "many categories" in self.quirks else 4
        )

    def _inputs(self, rng, rows, visits=1):
        people = np.arange(rows) // visits
        a, b, c = rng.normal(size=(3, rows))[:, people] + (visits > 1) * rng.normal(0, 0.1, (3, rows))
        a, b = (a.round(), b.round(1)) if "ties" in self.quirks else (a.round(3), b.round(3))
        kind = rng.integers(0, len(self._effects), rows)[people]
        gaps = (rng.random(rows) < 0.009) & ("rare gaps" in self.quirks)
        score = a - 0.6 * np.where(gaps, -2.5, b) + self._effects[kind]
        frame = {"a": a, "b": pl.Series(np.where(gaps, np.nan, b), nan_to_null=True), "c": np.exp(c).round(3)}
        return pl.DataFrame(frame | {"kind": [f"k{each}" for each in kind]}), score, people

    def _truth(self, score):
        """The risk, the mean, or the chance of living beyond YEAR."""
        is_long = "long tail" in self.quirks
        if self.task == "regression":
            return 100 * np.exp(score) if is_long else 50 + 10 * score
        if self.task == "survival":
            return np.exp(-self._hazard(score) * (YEAR + ("ties" in self.quirks)) ** self._shape)
        return expit(1.3 * score - 3 * is_long)

    @property
    def _shape(self):
        return 0.6 if "long tail" in self.quirks else 1.2

    def _hazard(self, score):
        return 0.25 * np.exp(score)

    def _outcomes(self, rng, score):
        truth, rows = self._truth(score), len(score)
        if self.task == "regression":
            is_long = "long tail" in self.quirks
            return {
                "y": (truth * rng.lognormal(-0.125, 0.5, rows) if is_long else rng.normal(truth, 6)).round(2)
            }
        if self.task == "survival":
            until, lost = (
                (rng.exponential(1 / self._hazard(score))) ** (1 / self._shape),
                rng.uniform(0, 12, rows),
            )
            until, lost = (np.floor(own) if "ties" in self.quirks else own.round(4) for own in (until, lost))
            return {"y": (until <= lost) * 1, "time": np.minimum(until, lost)}
        others = {"z": (rng.random(rows) < expit(-score)) * 1} if self.task == "multi-label" else {}
        return {"y": (rng.random(rows) < truth) * 1} | others

    @cached_property
    def clean(self):
        rng, visits = np.random.default_rng([self.seed, 3]), 3 if "repeated patients" in self.quirks else 1
        frame, score, people = self._inputs(rng, self.rows, visits)
        frame = frame.with_columns(**self._outcomes(rng, score))
        return (
            frame.with_columns(patient_id=pl.Series([f"p{own}" for own in people])) if visits > 1 else frame
        )

    @cached_property
    def new(self):
        """Other rows, and the truth for each."""
        frame, score, _ = self._inputs(np.random.default_rng([self.seed, 4]), 4000)
        return frame, self._truth(score)

    def sites(self):
        slips = pl.int_range(pl.len()).mod(500).eq(7) & ("outliers" in self.quirks)
        frame = self.clean.with_columns(a=pl.when(slips).then(999_999_999.0).otherwise("a"))
        shares = (0.8, 0.98) if "unequal sites" in self.quirks else (1 / 3, 2 / 3)
        cuts = [0, *(round(share * self.rows / 3) * 3 for share in shares), self.rows]
        return [frame[start:end] for start, end in pairwise(cuts)]

    def ours(self, folder, model, **keys):
        data = _KEYS[self.task] | {"categorical": ["kind"]}
        trained = unskew.load(simulated(job_for(folder, self.sites(), None, model, data, **keys)).folder)
        if self.task == "survival":
            return trained.predict_survival(self.new[0], [YEAR])[:, 0]
        if self.task == "regression":
            return trained.predict(self.new[0])
        chances = trained.predict_proba(self.new[0])
        return chances[:, 0 if self.task == "multi-label" else trained.classes.index("1")]

    def _numbers(self, frame):
        kinds = frame["kind"].str.slice(1).cast(int).to_numpy()
        gaps, plain = frame["b"].is_null().to_numpy(), frame.select("a", "b", pl.col("c") / 2).fill_null(0)
        return np.column_stack(
            [plain, *[gaps] * ("rare gaps" in self.quirks), np.eye(len(self._effects))[kinds]]
        )

    def theirs(self, model):
        """From as many rows as the sites train on, pooled and without the slips. Survival has Cox's model."""
        frame = self.clean[: round(0.8 * self.rows)]
        x, y, new = self._numbers(frame), frame["y"].to_numpy(), self._numbers(self.new[0])
        with warnings.catch_warnings(action="ignore"):
            if self.task == "survival":
                return _cox(x, frame["time"].to_numpy(), y, new)
            if self.task == "regression":
                peer = _peer(model, Ridge, MLPRegressor, HistGradientBoostingRegressor)
                return peer.fit(x, (y - y.mean()) / y.std()).predict(new) * y.std() + y.mean()
            peer = _peer(model, LogisticRegression, MLPClassifier, HistGradientBoostingClassifier)
            return peer.fit(x, y).predict_proba(new)[:, 1]

    def errors(self, predicted):
        """The root mean square and the mean of the errors, in deviations of the truth."""
        errors = (predicted - self.new[1]) / self.new[1].std()
        return float(np.sqrt(np.mean(errors**2))), float(abs(errors.mean()))


def _peer(model, linear, mlp, trees):
    stops = {"early_stopping": True, "random_state": 0}
    return {"linear": linear(), "mlp": mlp(learning_rate_init=0.005, **stops), "trees": trees(**stops)}[model]


def _cox(x, times, events, new):
    import pandas as pd
    from lifelines import CoxPHFitter

    x, new = (own[:, x.std(0) > 0] for own in (x, new))  # a category that no row has
    fitter = CoxPHFitter(penalizer=0.002).fit(
        pd.DataFrame(x).rename(columns=str).assign(t=times, e=events), "t", "e"
    )
    return fitter.predict_survival_function(pd.DataFrame(new).rename(columns=str), [YEAR]).to_numpy()[0]

"""Ranking metrics by day and by person. The bootstrap resamples people, because a person's days are correlated."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import wilcoxon
from sklearn.metrics import average_precision_score, matthews_corrcoef, roc_auc_score

from molehill.risk.decay import ALERT

RESAMPLE_COUNT = 200
PRECISION_CUTOFFS = (10, 25, 50)
FloatArray = NDArray[np.float64]


def rank_people(days: pl.DataFrame) -> pl.DataFrame:
    """Return each person's highest score and `rank`: 1 plus the number of negatives that score at least as high."""
    people = days.group_by("person").agg(pl.col("score").max(), pl.col("positive").any())
    people = people.sort("score", "positive", "person", descending=[True, False, False])
    return people.with_columns(rank=(~pl.col("positive")).cum_sum() + 1)


def compute_ranking_metrics(days: pl.DataFrame, allowed_alerts: float) -> dict[str, float]:
    """Return the ranking metrics of `days`. `allowed_alerts` is the false-alert budget for that period."""
    people = rank_people(days)
    ranks = people.filter("positive")["rank"].to_numpy()
    return {
        "above the budget's false people": int((ranks <= round(allowed_alerts) + 1).sum()),
        "day AUROC": roc_auc_score(days["positive"], days["score"]),
        "day AP": average_precision_score(days["positive"], days["score"]),
        "day MCC": matthews_corrcoef(days["positive"], days["score"] >= ALERT),
        "person AUROC": roc_auc_score(people["positive"], people["score"]),
        "person AP": average_precision_score(people["positive"], people["score"]),
        **{f"P@{cutoff}": float(people["positive"].head(cutoff).to_numpy().mean()) for cutoff in PRECISION_CUTOFFS},
        "MRR": float((1 / ranks).mean()),
    }


def bootstrap_average_precision(days: pl.DataFrame) -> FloatArray:
    """Return the day-level average precision of each resample. The seed is fixed, so runs can be paired."""
    days = days.sort("score", "person", "day")
    person_index, positive = days["person"].rank("dense").to_numpy() - 1, days["positive"].to_numpy()
    person_count, scores = int(person_index.max()) + 1, days["score"].to_numpy()
    draws = np.random.default_rng(0).multinomial(person_count, np.full(person_count, 1 / person_count), RESAMPLE_COUNT)
    usable = (weights for weights in draws if weights[person_index[positive]].any())
    return np.array(
        [average_precision_score(positive, scores, sample_weight=weights[person_index]) for weights in usable]
    )


def compute_p_values(
    days: pl.DataFrame, resampled: FloatArray, best_days: pl.DataFrame, best_resampled: FloatArray
) -> dict[str, float]:
    """Return two-sided p-values against the best run: bootstrap for average precision, Wilcoxon for insiders' ranks."""
    differences = best_resampled - resampled
    ranks, best_ranks = (
        rank_people(table).filter("positive").sort("person")["rank"].to_numpy() for table in (days, best_days)
    )
    return {
        "p AP": min(1, 2 * (min((differences <= 0).sum(), (differences >= 0).sum()) + 1) / (len(differences) + 1)),
        "p ranks": wilcoxon(ranks.astype(int) - best_ranks).pvalue if (ranks != best_ranks).any() else 1.0,
    }


def assign_folds(days: pl.DataFrame, training_insiders: pl.Series, fold_count: int) -> list[list[str]]:
    """Assign people to folds round-robin, stratified into training insiders, test insiders and negatives."""
    people = pl.concat(
        [rank_people(days).select("person", "positive"), training_insiders.to_frame().with_columns(positive=None)]
    )
    ordered = people.unique("person", keep="first").sort("positive", "person")["person"]
    return [ordered.gather_every(fold_count, fold).to_list() for fold in range(fold_count)]

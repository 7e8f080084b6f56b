"""The figures of docs/sites.md: how a text model labels the web log of a CERT directory.

python benchmarks/sites.py pages DIRECTORY    average precision on the job pages, where the log has page text
python benchmarks/sites.py hosts DIRECTORY    the sites nearest to each label, by name alone
python benchmarks/sites.py delays DIRECTORY   backtests without a model, with one, and with job search too
"""

import argparse
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import polars as pl
from sklearn.metrics import average_precision_score

from molehill.config import Settings
from molehill.config.models import SiteSettings
from molehill.evaluation.backtest import run_backtest
from molehill.reporting.grading import grade_backtest
from molehill.sources.rules import extract_site
from molehill.url_categories.categories import build_page_input
from molehill.url_categories.embedding_model import MIN_MARGIN, EmbeddingModel

TRAIN_UNTIL = datetime(2010, 6, 1, tzinfo=UTC)


def read_web_log(directory):
    log = pl.read_csv(next(directory.glob("http.csv*")), infer_schema=False).rename({"url": "url.full"})
    return log.with_columns(site=extract_site(pl.col("url.full")))


def compute_margins(model_name, texts):
    model = EmbeddingModel(SiteSettings(model=model_name, job_search=True))
    start_time = time.perf_counter()
    margins = pl.DataFrame([model.compute_margins(text) for text in texts])
    print(f"{len(texts):,} texts, {len(texts) / (time.perf_counter() - start_time):.0f} a second on one thread")
    return margins


def report_page_precision(model, directory):
    answers = (
        line.split(",") for path in directory.glob("answers/*-2/*.csv") for line in path.read_text().splitlines()
    )
    scripted_ids = [cells[1] for cells in answers if cells[0] == "http"]
    log = read_web_log(directory).with_columns(in_answers=pl.col("id").is_in(scripted_ids))
    # The answers list only the scripted visits to a job page, not the same person's other visits to it.
    log = log.with_columns(job_page=pl.col("in_answers").any().over("url.full"))
    margins = compute_margins(model, log.select(build_page_input(pl.col("site"), log.columns, "content")).to_series())
    score = margins["job_search"]
    is_labeled = (score >= MIN_MARGIN) & (score == margins.max_horizontal())
    for truth in log.select("job_page", "in_answers"):
        print(
            f"{truth.name}: {truth.sum()} visits; average precision {average_precision_score(truth, score):.3f}; "
            f"{(is_labeled & truth).sum()} of them are labelled, and {(is_labeled & ~truth).sum()} others"
        )
    print(f"Visits with another label: {(margins.drop('job_search').max_horizontal() >= MIN_MARGIN).sum()}")


def report_nearest_sites(model, directory):
    sites = read_web_log(directory)["site"].unique().sort()
    for label in compute_margins(model, sites):
        nearest = pl.DataFrame([sites, label]).top_k(10, by=label.name).sort(label.name, descending=True)
        print(
            f"{label.name}: {(label >= MIN_MARGIN).sum()} labelled;",
            *(f"{name} {margin:.2f}" for name, margin in nearest.rows()),
        )


def report_delays(model, directory):
    baseline_days = None
    for sites in ({}, {"model": model}, {"model": model, "job_search": True}):
        with TemporaryDirectory() as output_directory:
            start_time = time.perf_counter()
            grade = grade_backtest(
                run_backtest([directory], TRAIN_UNTIL, Path(output_directory), Settings(sites=sites))
            )
        days = {
            detection.incident.person: detection.delay / timedelta(days=1)
            for detection in grade.detected
            if detection.incident.scenario == "2"
        }
        baseline_days = baseline_days or days
        days_earlier = sorted(
            round(baseline_days[person] - days[person], 1) for person in days if person in baseline_days
        )
        print(
            f"{sites}: {time.perf_counter() - start_time:.1f} s; caught {grade.counts_by_scenario}; "
            f"{len(grade.false_alerts)} false; scenario 2 after a median of {median(days.values()):.1f} days; "
            f"days earlier than without: {days_earlier}"
        )


if __name__ == "__main__":
    figures = {"pages": report_page_precision, "hosts": report_nearest_sites, "delays": report_delays}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    args = parser.parse_args()
    figures[args.figure](args.model, args.directory)

"""Commands that evaluate detection on a copy of history."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from molehill.cli.app import app
from molehill.cli.options import (
    DetectorsOption,
    ExplainOption,
    LabelsOption,
    PathsArgument,
    build_time_option,
    configure_allocator,
    get_settings_with_overrides,
)
from molehill.errors import InputError

COMPARISON_COLUMNS = [
    "detector",
    "caught",
    "of",
    "false alerts",
    "delay days",
    "day AUROC",
    "day AP",
    "person AP",
    "training s",
]

DEFAULT_BUDGET_MULTIPLIERS = (1, 2, 10)  # of budget.false_alerts_per_week


@app.command("compare")
def handle_compare(
    context: typer.Context,
    train_until: Annotated[datetime, build_time_option("Learn from the time before this, and grade the time after.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the table and plots.")],
    paths: PathsArgument = None,
    detectors: DetectorsOption = None,
    labels: LabelsOption = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="Add a run for each value of alpha, bottleneck, own_past, tau, k or gamma."
        ),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(min=2, max=20, metavar="N", help="Also cross-validate, on N groups of people.")
    ] = None,
    explain: ExplainOption = False,
) -> None:
    """Grade detectors side by side against known insiders. Needs the `explain` extra."""
    configure_allocator()
    import polars as pl

    from molehill.evaluation.compare import compare_detectors

    settings = get_settings_with_overrides(context, detectors, labels)
    table = compare_detectors(paths or [], train_until, out, settings, sweep or [], folds or 0, explain)
    table_format = {"tbl_hide_column_data_types": True, "tbl_hide_dataframe_shape": True, "tbl_formatting": "MARKDOWN"}
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, fmt_str_lengths=60, **table_format):  # type: ignore[arg-type]
        print(table.select(COMPARISON_COLUMNS))
    print(f"Every measure: {out / 'comparison.csv'}\nPlots: {out / 'comparison.png'}")


@app.command("drill")
def handle_drill(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            help="Files of ECS events, or a CERT directory. By default the stored history, or else the cluster's.",
        ),
    ] = None,
    train_until: Annotated[
        datetime | None,
        build_time_option("Learn before this time and plant after it; by default it is chosen for you."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for drill.json.")] = Path("molehill-drill"),
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Another number chooses other people and days.")] = 0,
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="How many people get each story at each strength.")
    ] = 4,
    strengths: Annotated[
        str, typer.Option(metavar="A,B", help="How much the insiders do, as multiples of each story's own amounts.")
    ] = "0.25,0.5,1,2",
    budgets: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="Budgets of false alerts a week to try; by default 1, 2 and 10 times the config's."
        ),
    ] = None,
    stories: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Also plant your own stories, from this directory of YAML files."),
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="A,B", help="Plant only these stories, such as usb-sudden,mail-slow.")
    ] = None,
    detectors: DetectorsOption = None,
    train: Annotated[
        str | None,
        typer.Option(
            metavar="DETECTOR", help="Train this supervised detector on half of the stories, and grade it on the rest."
        ),
    ] = None,
    use: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Run no drill, but have the agent use the bundle that --train wrote."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Plant invented insiders in a copy of your history, and see how many would be caught."""
    configure_allocator()
    from rich.console import Console

    from molehill.evaluation.drill.results import format_drill_result
    from molehill.evaluation.drill.runner import DrillPlan, run_drill
    from molehill.evaluation.drill.scenario import load_scenarios
    from molehill.evaluation.drill.training import activate_drill_bundle, with_supervised_detector

    settings = get_settings_with_overrides(context, detectors)
    if use:
        if paths or train:
            raise InputError("--use runs no drill, so it takes neither paths nor --train.")
        print(f"In use from the agent's next run: {activate_drill_bundle(use, settings).name}")
        return
    settings, configured_budget = (
        with_supervised_detector(settings, train) if train else settings,
        settings.budget.false_alerts_per_week,
    )
    plan = DrillPlan(
        load_scenarios(stories or [], [name.strip() for name in only.split(",")] if only else []),
        parse_number_list("--strengths", strengths, 20),
        parse_number_list("--budgets", budgets, 1000)
        if budgets
        else [configured_budget * multiplier for multiplier in DEFAULT_BUDGET_MULTIPLIERS],
        repeats,
        seed,
        is_supervised=bool(train),
    )
    result = run_drill(paths or [], train_until, out, settings, plan)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 120
    console.print(format_drill_result(result))
    print(f"\nAs JSON: {out / 'drill.json'}" + f"\nThe drill-trained bundle: {out / 'bundle'}" * bool(train))


def parse_number_list(option: str, text: str, maximum: float) -> list[float]:
    """Parse the value `text` of `option` as up to ten distinct comma-separated numbers in (0, `maximum`]."""
    try:
        numbers = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= 10 or not all(0 < number <= maximum for number in numbers):
        raise InputError(
            f"{option} is {text!r}; it must be up to ten numbers above 0 and up to {maximum}, as in 0.5,1,2"
        )
    return numbers

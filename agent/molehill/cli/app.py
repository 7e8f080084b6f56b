"""The `molehill` command and its global options."""

from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer.core import TyperCommand, TyperGroup

if TYPE_CHECKING:
    from molehill.config import Settings

# Every command, in the order in which a new user needs them.
HELP_PANELS = {
    "Try it": ["demo", "inspect", "backtest"],
    "Run it": ["setup", "check", "run", "status"],
    "Work on alerts": ["explain", "verdict", "suppress", "watch", "decisions", "undo", "held", "release"],
    "Measure and retrain": ["drill", "compare", "backfill", "train", "rollback"],
    "Personal data": ["unmask", "hold", "forget"],
}
PANEL_BY_COMMAND = {name: panel for panel, names in HELP_PANELS.items() for name in names}


class CommandGroup(TyperGroup):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, command in self.commands.items():
            cast(TyperCommand, command).rich_help_panel = PANEL_BY_COMMAND[name]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, move_config_option_first(args))

    def list_commands(self, ctx: object) -> list[str]:
        return [name for name in PANEL_BY_COMMAND if name in self.commands]


def move_config_option_first(args: list[str]) -> list[str]:
    """Move --config and its value to the front of `args`, so that it is also accepted after the command."""
    for index, arg in enumerate(takewhile(lambda arg: arg != "--", args)):
        end = index + (2 if arg == "--config" else 1)
        if arg.partition("=")[0] == "--config" and end <= len(args):
            return [*args[index:end], *move_config_option_first([*args[:index], *args[end:]])]
    return args


app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    epilog=(
        "Start with `molehill demo`, which needs no server. For your own logs, write molehill.yaml with the line "
        '`elasticsearch: {url: "https://HOST:9200"}`, then run setup, check and run. '
        "`molehill COMMAND --help` describes a command."
    ),
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"molehill {version('molehill')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="MOLEHILL_CONFIG", help="The config; by default ./molehill.yaml."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log more.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find insider threats in the logs of an Elastic stack."""
    from molehill.console import configure_logging

    configure_logging(verbose=verbose)
    context.obj = config


def get_settings(context: typer.Context) -> Settings:
    """Load the settings from the --config file, or else from the working directory."""
    from molehill.config import load_settings
    from molehill.config.yaml_loader import find_default_config

    return load_settings(context.obj or find_default_config())

"""Commands that prepare and check an installation."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from molehill.cli.app import app, get_settings
from molehill.console import escape_control_characters
from molehill.errors import InputError

if TYPE_CHECKING:
    from molehill.config import Settings
    from molehill.diagnostics.cluster_checks import CheckResult

PASSWORD_VARIABLES = ("KIBANA_PASSWORD", "AGENT_PASSWORD")


@app.command("setup")
def handle_setup(
    context: typer.Context,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Change nothing; print what would be installed, and its API keys and roles."),
    ] = False,
    kibana_files: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Write Kibana's files for import; do not contact Kibana."),
    ] = None,
    accounts: Annotated[
        bool,
        typer.Option(
            "--accounts",
            help="On a new cluster, only set kibana_system's password to KIBANA_PASSWORD, "
            "and create the user molehill with AGENT_PASSWORD. Both are environment variables.",
        ),
    ] = False,
) -> None:
    """Install Molehill's indices, and its rules and dashboards for Kibana. Safe to repeat."""
    from molehill.elastic.client import Cluster
    from molehill.elastic.indices import install_cluster_components, list_cluster_components

    settings = get_settings(context)
    if accounts:
        if kibana_files:
            raise InputError("--accounts and --kibana-files are both given; run setup once with each")
        _set_up_accounts(settings, dry_run)
        return
    if not dry_run:
        with Cluster(settings.elasticsearch) as cluster:
            install_cluster_components(cluster)
    print("Would install:" if dry_run else "Installed:", *list_cluster_components(), sep="\n  ")
    if settings.kibana.url and not kibana_files:
        _install_in_kibana(settings, dry_run)
    else:
        _write_kibana_files(settings, kibana_files, dry_run)
    if dry_run:
        _print_roles(settings)
    else:
        print("\nNext run `molehill check`, then `molehill run`. `molehill setup --dry-run` prints API keys and roles.")


def _set_up_accounts(settings: Settings, dry_run: bool) -> None:
    from molehill.elastic.client import Cluster
    from molehill.elastic.roles import create_accounts

    if missing := [name for name in PASSWORD_VARIABLES if not os.environ.get(name)]:
        raise InputError(f"--accounts reads passwords from the environment; set {' and '.join(missing)}")
    if not dry_run:
        with Cluster(settings.elasticsearch) as cluster:
            create_accounts(cluster, settings, *(os.environ[name] for name in PASSWORD_VARIABLES))
    print(
        "Would set:" if dry_run else "Set:",
        "password of kibana_system",
        "role molehill-agent",
        "user molehill",
        sep="\n  ",
    )


def _print_roles(settings: Settings) -> None:
    from molehill.elastic.roles import (
        build_agent_role,
        build_analyst_role,
        build_api_key_request,
        build_erasure_role,
        build_setup_role,
    )

    roles = {
        "setup": build_setup_role(settings.kibana),
        "agent": build_agent_role(settings),
        "analyst": build_analyst_role(settings.indices, settings.kibana),
        "erasure": build_erasure_role(settings),
    }
    print(
        "\nSend the API key requests or the role requests below in Dev Tools, signed in as an administrator.\n"
        "An API key cannot be assigned a role: without role_descriptors it has all of its creator's privileges."
    )
    for name in ("setup", "agent", "erasure"):
        request = build_api_key_request(f"molehill-{name}", roles[name])
        print(f"\nPOST _security/api_key\n{json.dumps(request, indent=2)}")
    for name, role in roles.items():
        print(f"\nPUT _security/role/molehill-{name}\n{json.dumps(role, indent=2)}")


def _install_in_kibana(settings: Settings, dry_run: bool) -> None:
    from molehill.kibana.client import KibanaSpace
    from molehill.kibana.install import install_kibana_components, list_kibana_components

    if not dry_run:
        with KibanaSpace(settings.kibana, settings.elasticsearch) as space:
            install_kibana_components(space, settings.indices)
    space_url = f"{settings.kibana.url}/s/{settings.kibana.space}"
    print(
        f"{'Would install' if dry_run else 'Installed'} in {space_url}:",
        *list_kibana_components(settings.indices),
        sep="\n  ",
    )
    print("The rules run under the credentials that install them: do not delete that API key or let it expire.")
    print(
        f"As an administrator, open {space_url}/app/security/rules once, "
        "so that Kibana prepares the space for analysts."
    )


def _write_kibana_files(settings: Settings, requested_directory: Path | None, dry_run: bool) -> None:
    from molehill.kibana.install import list_kibana_components, write_import_files

    directory = requested_directory or settings.data_dir / "kibana"
    if dry_run:
        print(
            f"Would write to {directory}, for import into Kibana:",
            *list_kibana_components(settings.indices),
            sep="\n  ",
        )
        return
    try:
        if not requested_directory:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        print(f"\n{write_import_files(directory, settings.indices, settings.kibana.space)}")
    except OSError as error:
        if requested_directory:
            raise
        # Setup is often run on another machine or by another user than the agent.
        print(
            f"\nKibana's files were not written to {directory}: {error.strerror}. No alert reaches Elastic Security "
            "without them: set kibana.url, or run `molehill setup --kibana-files DIR`."
        )


@app.command("check")
def handle_check(
    context: typer.Context,
    end_to_end: Annotated[
        bool, typer.Option("--end-to-end", help="Also send a test alert, and see Elastic Security promote it once.")
    ] = False,
) -> None:
    """Check the config, the cluster and your logs, and say what to fix. By default it changes nothing."""
    levels = set()
    for level, text in _run_checks(get_settings(context), end_to_end):
        levels.add(level)
        print(f"{level:<5}", "\n".join(str(escape_control_characters(line)) for line in text.split("\n")), flush=True)
    if "mend" in levels:
        raise typer.Exit(1)


def _run_checks(settings: Settings, end_to_end: bool) -> Iterator[CheckResult]:
    from molehill.diagnostics.cluster_checks import check_cluster
    from molehill.diagnostics.data_checks import check_config, check_data_directory, check_events
    from molehill.diagnostics.kibana_checks import check_kibana, check_promotion
    from molehill.elastic.client import Cluster

    # The command is interactive, so report an unreachable cluster without retries.
    with Cluster(settings.elasticsearch.model_copy(update={"retries": 0})) as cluster:
        yield from (cluster_results := [*check_cluster(cluster, settings)])
        if is_connected := cluster_results[0].level == "ok":
            yield from check_events(settings, cluster)
    yield from check_config(settings)
    yield from check_data_directory(settings)
    yield from check_kibana(settings)
    if end_to_end and is_connected:
        with Cluster(settings.elasticsearch) as cluster:
            yield from check_promotion(cluster, settings.kibana)

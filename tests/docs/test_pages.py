"""The manual's commands, links and snippets match the product."""

import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import pytest
import typer
import yaml

from molehill.cli.app import PANEL_BY_COMMAND, app, move_config_option_first
from molehill.config import load_settings
from molehill.evaluation.drill.scenario import load_scenario
from molehill.signals.catalog import Signal
from molehill.sources.profiles import load_profiles
from support.manual import PAGES, ROOT, get_block_commands, get_code_blocks, get_inline_commands, parse_tokens

CLI = typer.main.get_command(app)
PLACEHOLDER_VALUES = {"COMMAND": "status", "DATE": "2026-06-01", "TIME": "2026-06-01T14:00Z", "N": "50"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def get_usage_error(arguments):
    """Return the CLI parser's error for `arguments`, or None if they are valid. No command is run."""
    args = [PLACEHOLDER_VALUES.get(arg, arg) for arg in (arg.strip("[]") for arg in arguments)]
    args = move_config_option_first(args)
    start = next((index for index, arg in enumerate(args) if arg in PANEL_BY_COMMAND), len(args))
    try:
        with suppress(typer.Exit):  # --help and --version
            _, unparsed, _ = CLI.make_parser(typer.Context(CLI)).parse_args(args[:start])
            if unparsed:
                return f"No such command: {unparsed[0]}"
            if start < len(args):
                CLI.commands[args[start]].make_context(args[start], args[start + 1 :])
    except Exception as error:  # typer does not export the base of its usage errors
        return error.format_message()
    return None


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("stats", "No such command"),
        ("--conf x status", "No such option"),
        ("status --conf x", "No such option"),
        ("explain ann bob", "extra argument"),
        ("verdict ann --reason why", "Missing argument"),
        ("run --once --now yesterday", "is not a date"),
    ],
)
def test_an_invalid_command_line_is_detected(line, expected_error):
    assert expected_error in get_usage_error(line.split())


def test_the_config_option_is_valid_after_the_command():
    assert get_usage_error(["status", "--config", "x"]) is None


@each_page
def test_every_command_line_parses(page):
    errors = [(line, error) for line in get_block_commands(page) if (error := get_usage_error(line))]
    errors += [
        (line, error)
        for line in get_inline_commands(page)
        if (error := get_usage_error(line)) and "Missing" not in error
    ]
    assert not errors


def test_every_command_is_in_a_panel_and_in_the_manual():
    documented = {
        arg for page in PAGES for line in get_block_commands(page) + get_inline_commands(page) for arg in line
    }
    assert set(CLI.commands) == set(PANEL_BY_COMMAND)
    assert not set(PANEL_BY_COMMAND) - documented


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    page_tokens = parse_tokens(page)
    headings = [
        page_tokens[index + 1].content for index, token in enumerate(page_tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    def is_resolvable(link):
        target = (page.parent / unquote(link.path)).resolve() if link.path else page
        return (
            target.is_relative_to(ROOT)
            and target.exists()
            and (not link.fragment or link.fragment in get_anchors(target))
        )

    links = [urlsplit(link) for token in parse_tokens(page) if (link := token.attrGet("href") or token.attrGet("src"))]
    assert not [link.geturl() for link in links if not link.scheme and not is_resolvable(link)]


@pytest.mark.parametrize(
    "text", [pytest.param(text, id=page.name) for page in PAGES for text in get_code_blocks(page, "yaml")]
)
def test_every_yaml_snippet_loads_as_a_config_signal_scenario_or_profile(text, tmp_path):
    (path := tmp_path / "snippet.yaml").write_text(text)
    content = yaml.safe_load(text)
    if isinstance(content, list):
        assert [Signal(**signal) for signal in content]
    elif "scenes" in content:
        assert load_scenario(path).scenes
    elif "rules" in content:
        assert set(load_profiles(tmp_path).fields) >= set(content["account"])
    else:
        assert load_settings(path).model_fields_set >= content.keys()

"""The manual's pages, their code blocks, and a helper that runs their commands in this process."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from typer.testing import CliRunner

from molehill.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "onnx_models/README.md"])


@cache
def parse_tokens(page):
    """Return the Markdown block tokens of `page`, each followed by its children."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def get_code_blocks(page, language):
    return [token.content for token in parse_tokens(page) if token.type == "fence" and token.info == language]


def get_block_commands(page):
    """Return the arguments of each `molehill` line in the code blocks of `page`."""
    blocks = [token.content for token in parse_tokens(page) if token.type in ("fence", "code_block")]
    return _parse_commands(line for block in blocks for line in block.replace("\\\n", " ").splitlines())


def get_inline_commands(page):
    """Return the arguments of each `molehill` command in inline code, which may omit required arguments."""
    return _parse_commands(token.content for token in parse_tokens(page) if token.type == "code_inline")


def _parse_commands(lines):
    commands = (re.match(r"\s*(?:\$ )?(?:[A-Z_]+=\S+ )*(?:\S*bin/)?molehill (.*)", line) for line in lines)
    return [shlex.split(re.split(r" (?:[|>]|&&) ", command[1])[0], comments=True) for command in commands if command]


def run_molehill(*arguments):
    """Run a command, assert that it succeeds, and return its standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout

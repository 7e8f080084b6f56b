"""pyproject.toml declares exactly the dependencies that the source imports."""

import re
import sys
import tomllib

from support.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULE_BY_PACKAGE = {"pyyaml": "yaml", "scikit-learn": "sklearn", "xgboost-cpu": "xgboost", "tzdata": "zoneinfo"}
IMPORT_PATTERN = re.compile(r"^ *(?:import|from(?= \S+ import )) (\w+)", re.MULTILINE)
TRANSITIVE_MODULES = {"py4j", "pydantic_core"}  # pinned by pyspark and pydantic


def get_module_names(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {MODULE_BY_PACKAGE.get(name, name.replace("-", "_")) for name in names}


def test_every_imported_library_is_declared_and_every_declared_one_is_imported():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "agent").rglob("*.py"))
    imported = set(IMPORT_PATTERN.findall(source))
    extras = [
        requirement
        for extra, requirements in PROJECT["optional-dependencies"].items()
        if extra != "dev"
        for requirement in requirements
    ]
    declared = get_module_names([*PROJECT["dependencies"], *extras])
    assert not declared - imported
    assert not imported - declared - TRANSITIVE_MODULES - sys.stdlib_module_names


def test_the_changelogs_latest_release_is_this_version():
    assert re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == PROJECT["version"]

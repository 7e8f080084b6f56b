"""The manual and the examples agree with the settings."""

import re
from functools import reduce
from pathlib import Path

import yaml

from molehill.config import Settings, load_settings
from molehill.config.loader import is_section, iter_config_keys

ROOT = Path(__file__).parents[2]
DOCUMENTED_DEFAULTS = dict(
    re.findall(r"^\| `([\w.]+)` \| (.+?) \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
)


def get_setting(settings, key):
    return reduce(lambda section, name: getattr(section, name, None), key.split("."), settings)


def test_the_manual_lists_every_key_and_no_other():
    assert set(DOCUMENTED_DEFAULTS) == {
        ".".join(key) for key, annotation in iter_config_keys() if not is_section(annotation)
    }


def test_the_documented_defaults_match_the_settings():
    defaults = Settings()
    for key, cell in DOCUMENTED_DEFAULTS.items():
        if cell == "none":
            assert not get_setting(defaults, key), key
        else:
            keys = reduce(lambda value, name: {name: value}, reversed(key.split(".")), yaml.safe_load(cell.strip("`")))
            assert get_setting(Settings.model_validate(keys), key) == get_setting(defaults, key), key


def test_the_example_loads_with_and_without_its_commented_keys(tmp_path):
    example = ROOT / "conf/molehill.yaml"
    (tmp_path / "all.yaml").write_text(example.read_text().replace("\n  # ", "\n  "))
    assert load_settings(example).budget == Settings().budget
    assert load_settings(tmp_path / "all.yaml").people.directory.path == tmp_path / "staff.csv"


def test_kubernetes_probes_the_port_that_its_config_serves():
    config, _, deployment = yaml.safe_load_all((ROOT / "conf/kubernetes.yaml").read_text())
    monitoring = Settings.model_validate(yaml.safe_load(config["data"]["molehill.yaml"])).monitoring
    assert monitoring.address.is_unspecified
    assert deployment["spec"]["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] == monitoring.port

"""The detection rules, from rules.yaml and attack.yaml."""

from importlib.resources import files

import yaml

from molehill.elastic.client import Json


def load_packaged_yaml(name: str) -> Json:
    content: Json = yaml.safe_load(files(__package__).joinpath(f"{name}.yaml").read_bytes())
    return content


def build_rules() -> dict[str, Json]:
    """Return the rules by their keys in rules.yaml. The rule `alerts` promotes Molehill's alerts."""
    specs = load_packaged_yaml("rules")
    rules = {name: specs["every_rule"] | rule for name, rule in specs["rules"].items()}
    rules["alerts"]["threat"] = [
        _build_threat(tactic, techniques) for tactic, techniques in load_packaged_yaml("attack").items()
    ]
    return rules


def _build_threat(tactic: str, techniques: dict[str, str]) -> Json:
    """Return the ATT&CK mapping of `tactic` ("ID name"), with subtechniques nested under their techniques."""

    def build_entry(kind: str, id_: str, name: str) -> Json:
        return {"id": id_, "name": name, "reference": f"https://attack.mitre.org/{kind}/{id_.replace('.', '/')}/"}

    entries = [build_entry("techniques", *technique) for technique in techniques.items()]
    return {
        "framework": "MITRE ATT&CK",
        "tactic": build_entry("tactics", *tactic.split(" ", 1)),
        "technique": [
            parent | {"subtechnique": [entry for entry in entries if entry["id"].startswith(f"{parent['id']}.")]}
            for parent in entries
            if "." not in parent["id"]
        ],
    }

"""Contents of the built wheel."""

from pathlib import Path
from zipfile import ZipFile

from hatchling.build import build_wheel

ROOT = Path(__file__).parents[2]


def test_the_wheel_contains_every_module_and_all_package_data(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    packaged = set(ZipFile(tmp_path / build_wheel(str(tmp_path))).namelist())
    files = [path.relative_to(ROOT / "agent") for path in (ROOT / "agent/molehill").rglob("*") if path.is_file()]
    expected = {path.as_posix() for path in files if path.suffix != ".pyc" and not path.name.startswith(".")}
    assert "molehill/signals/signals.yaml" in expected
    assert expected <= packaged

import tomllib

import pytest

from support.manual import ROOT, get_code_blocks


@pytest.fixture
def plugin_directory(tmp_path):
    """A site-packages directory that contains the example detector of docs/api.md, as pip would install it."""
    page, directory = ROOT / "docs/api.md", tmp_path / "site-packages"
    [(group, entry_points)] = tomllib.loads(get_code_blocks(page, "toml")[0])["project"]["entry-points"].items()
    (dist_info := directory / "my_detectors-1.dist-info").mkdir(parents=True)
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-detectors\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entry_points.items())
    )
    [module] = [code for code in get_code_blocks(page, "python") if code.startswith("# my_detectors.py")]
    (directory / "my_detectors.py").write_text(module)
    return directory

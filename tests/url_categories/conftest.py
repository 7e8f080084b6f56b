import json

import pytest

from molehill.activity import ActivityBatch
from molehill.config import Settings
from molehill.sources.files.reader import read_paths
from molehill.sources.profiles import load_configured_profiles
from support.chat import ChatServer
from support.normalization import TIMESTAMP


@pytest.fixture
def chat_server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def classify_visits(tmp_path):
    """classify_visits(visits, **sites) returns each visit's label in a backtest. A visit is a URL or event fields."""

    def classify(visits, **sites):
        events = [{"url.full": visit} if isinstance(visit, str) else visit for visit in visits]
        lines = [
            json.dumps({"@timestamp": TIMESTAMP, "user.name": f"u{index:03}", **event})
            for index, event in enumerate(events)
        ]
        (tmp_path / "web.ndjson").write_text("\n".join(lines))
        profiles = load_configured_profiles(Settings(sites=sites, data_dir=tmp_path / "data"))
        return (
            ActivityBatch.concat(read_paths([tmp_path / "web.ndjson"], profiles))
            .activity.sort("account")["detail"]
            .to_list()
        )

    return classify

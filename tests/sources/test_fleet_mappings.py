"""The cluster reader, on indices with the mappings of Elastic's integrations."""

from datetime import UTC, datetime

import pytest

from support.mappings import index_stream_events, list_streams, select_samples
from support.reading import assert_same_batches, create_reader, normalize_documents, read_from_server


@pytest.mark.parametrize("constants", [False, True])
def test_samples_on_fleet_mappings_are_read_as_from_files(cluster, shared, constants):
    samples = {stream: select_samples(shared, stream) for stream in list_streams(shared)}
    for stream, events in samples.items():
        index_stream_events(cluster, shared, stream, events, constants=constants)
    expected = normalize_documents([event for events in samples.values() for event in events])
    time_range = {"since": datetime(1980, 1, 1, tzinfo=UTC), "until": datetime(2100, 1, 1, tzinfo=UTC)}

    assert expected.activity["source"].n_unique() >= 9
    assert_same_batches(read_from_server(create_reader(cluster), **time_range), expected)

"""Kill the agent at random times, rerun it, and compare all documents with those of an uninterrupted run.

PYTHONPATH=tests python benchmarks/kills.py [KILLS [SEED]]
"""

import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    from molehill.config.models import ElasticsearchSettings
    from molehill.elastic.client import Cluster
    from support.isolation import isolate_environment
    from support.kills import iter_kill_trials
    from support.opensearch import OpenSearch

    isolate_environment()
    kill_count, seed = [*map(int, sys.argv[1:]), *[200, 0][len(sys.argv) - 1 :]]
    mismatch_count = 0
    with (
        OpenSearch(fast_start=True) as server,
        Cluster(ElasticsearchSettings(url=server.url)) as cluster,
        TemporaryDirectory() as directory,
    ):
        for number, (stage, is_equal) in enumerate(
            islice(iter_kill_trials(cluster, Path(directory), seed), kill_count), 1
        ):
            mismatch_count += not is_equal
            print(f"{number:>4}  {'same' if is_equal else 'DIFFERENT'}  {stage}", flush=True)
    print(f"{kill_count} kills; the documents differed after {mismatch_count}.")
    sys.exit(bool(mismatch_count))

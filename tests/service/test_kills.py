from itertools import islice

from support.kills import STAGES, iter_kill_trials


def test_the_run_after_a_kill_in_each_kind_of_cycle_writes_the_same_documents(cluster, tmp_path):
    trials = islice(iter_kill_trials(cluster, tmp_path, seed=1), len(STAGES))
    assert list(trials) == [(stage.name, True) for stage in STAGES]

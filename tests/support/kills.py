"""Crash-recovery trials: kill a cycle at a seeded random operation, rerun it, and compare the indexed documents."""

import logging
import multiprocessing
import os
import random
import shutil
import signal
from dataclasses import dataclass
from datetime import datetime

import structlog

from molehill import atomic_write
from molehill.demo.output import index_demo_events
from molehill.elastic.client import Cluster
from molehill.elastic.indices import delete_risk_indices_before
from molehill.service.cycle import run_cycle
from molehill.storage.data_directory import DataDirectory
from molehill.storage.state_database import StateDatabase
from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, Agent, generate_organization, make_exfiltration
from support.cluster_resources import index_events

# The fork server preloads the modules, so that each subprocess starts quickly.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["molehill.service.cycle"])
OUTPUT_INDICES = "molehill-alerts,molehill-people,molehill-health"


@dataclass(frozen=True)
class TrialStage:
    name: str
    now: datetime


STAGES = [
    TrialStage("first start", LIVE_FROM),
    TrialStage("alerts, one held", NIGHT + HOUR),
    TrialStage("late events", NIGHT + 3 * HOUR),
    TrialStage("a new day: retention, release", LIVE_FROM + 2 * DAY + HOUR),
]


def run_child_cycle(settings, now, kill_at, operation_count):
    """Run a cycle, and send SIGKILL to this process after its `kill_at`-th request, file write or checkpoint update."""

    def count_calls(function):
        def wrapper(*arguments, **options):
            result = function(*arguments, **options)
            with operation_count.get_lock():
                operation_count.value += 1
                if operation_count.value == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    atomic_write.fsync_path = count_calls(lambda path: None)
    Cluster.call_api_raw = count_calls(Cluster.call_api_raw)
    StateDatabase.update_checkpoint = count_calls(StateDatabase.update_checkpoint)
    data_directory = DataDirectory.from_settings(settings)
    with data_directory.acquire_lock():
        run_cycle(settings, data_directory, now)


def run_subprocess(settings, now, kill_at=None):
    """Run `run_child_cycle` in a subprocess. Return its number of operations, and whether it was killed."""
    operation_count = PROCESS_CONTEXT.Value("i")
    process = PROCESS_CONTEXT.Process(target=run_child_cycle, args=(settings, now, kill_at, operation_count))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return operation_count.get_obj().value, process.exitcode != 0


def get_output_documents(agent):
    """Return all output documents by index, without the heartbeats' per-run counters, which are lower after a kill."""
    documents = {index: agent.get_documents(index) for index in [*OUTPUT_INDICES.split(","), "molehill-risk-*"]}
    for document in documents["molehill-health"].values():
        for counter_name in ("events_read", "events_skipped", "events_too_late", "people_scored", "alerts_raised"):
            document["molehill"].pop(counter_name, None)
    return documents


def reset_agent(agent):
    """Delete the agent's data directory and output indices."""
    shutil.rmtree(agent.settings.data_dir)
    agent.cluster.call_api("DELETE", f"/{OUTPUT_INDICES}")
    delete_risk_indices_before(agent.cluster, (LIVE_FROM + 9 * DAY).date())


def iter_kill_trials(cluster, directory, seed):
    """Yield (stage name, whether the documents equal an uninterrupted run's) for each effective kill, indefinitely."""
    organization, rng = generate_organization(12, 30, 3, insiders=False), random.Random(seed)
    people = organization.directory["account"].unique(maintain_order=True)
    index_demo_events(cluster, organization.events)
    exfiltration_events = [event for person in people[:3] for event in make_exfiltration(NIGHT, person)[::4]]
    index_events(
        cluster,
        "logs-extra",
        exfiltration_events + make_exfiltration(NIGHT - 2 * HOUR, people[4], ingested=NIGHT + 2 * HOUR),
    )
    agent = Agent.create(cluster, directory, budget={"daily_ceiling": 1})
    reference = [(run_subprocess(agent.settings, stage.now)[0], get_output_documents(agent)) for stage in STAGES]
    assert len(reference[-1][1]["molehill-alerts"]) >= 2
    while True:
        reset_agent(agent)
        for stage, (operation_count, expected) in zip(STAGES, reference, strict=True):
            _, was_killed = run_subprocess(agent.settings, stage.now, rng.randint(1, operation_count))
            run_subprocess(agent.settings, stage.now)
            is_equal = get_output_documents(agent) == expected
            if was_killed or not is_equal:
                yield stage.name, is_equal

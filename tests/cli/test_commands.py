"""The commands that no other test runs through the command line."""

import re

import polars as pl

from support.agent import DAY, HOUR, LIVE_FROM, NIGHT, make_exfiltration
from support.privacy import CliHarness


def test_backfill_stores_the_clusters_past(new_agent):
    since, until = (LIVE_FROM - 3 * DAY).isoformat(), LIVE_FROM.isoformat()
    output = CliHarness(new_agent.settings)("backfill", "--since", since, "--until", until)

    store = new_agent.data_directory.activity_store
    counts = re.match(r"Read ([\d,]+) new events, and skipped ([\d,]+)", output).groups()
    read_count, skipped_count = (int(count.replace(",", "")) for count in counts)
    assert read_count - skipped_count == store.scan(*store.list_days()).collect()["count"].sum() > 0


def test_rollback_returns_to_the_bundle_before_train(agent):
    run_command, first_bundle = CliHarness(agent.settings), agent.get_status()["bundle"]["name"]
    assert first_bundle not in run_command("train", "--until", (LIVE_FROM - HOUR).isoformat())
    assert run_command("rollback").strip().endswith(first_bundle)


def test_release_sends_the_alerts_that_held_lists(agent, index_events, people, monkeypatch):
    monkeypatch.setattr("molehill.publishing.rate_limit.CRITICAL", None)
    index_events("logs-extra", make_exfiltration(NIGHT, people[0]) + make_exfiltration(NIGHT + HOUR, people[1]))
    agent = agent.with_settings(budget={"daily_ceiling": 1})
    agent.run(NIGHT + 2 * HOUR)
    run_command = CliHarness(agent.settings)

    [line] = run_command("held").splitlines()
    assert run_command("release", line.split()[0]) == "Alerts released: 1.\n"
    assert agent.get_alerted_users() == sorted(people[:2])


def test_backtest_and_compare_grade_the_same_incident(new_agent, index_events, sample_account, tmp_path):
    index_events("logs-extra", make_exfiltration(NIGHT, sample_account))
    labels = tmp_path / "labels.csv"
    labels.write_text(f"person,start,end,type\n{sample_account},{NIGHT:%F},{NIGHT + DAY:%F},exfiltration\n")
    run_command, options = CliHarness(new_agent.settings), ["--train-until", LIVE_FROM.date(), "--labels", labels]

    assert "1 of 1" in run_command("backtest", *options, "--out", tmp_path / "backtest")
    run_command("compare", *options, "--detectors", "burst", "--out", tmp_path / "compare")
    assert pl.read_csv(tmp_path / "compare/comparison.csv")["detector", "caught", "of"].rows() == [("burst", 1, 1)]

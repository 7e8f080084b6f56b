import json
import subprocess
import sys

COMMAND = [sys.executable, "-c", "from molehill.cli import main; main()", "inspect"]


def make_logon(name, dataset="app.auth", **user):
    event = {"category": ["authentication"], "type": ["start"], "outcome": "success", "dataset": dataset}
    return {"@timestamp": "2025-03-03T09:15:01.123456+01:00", "event": event, "user": {"name": name, **user}}


def write_events(directory, events):
    path = directory / "events.ndjson"
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def run_inspect(directory, events):
    return subprocess.run([*COMMAND, write_events(directory, events)], capture_output=True, text=True, check=False)


def test_each_activity_is_a_json_line_and_skipped_events_are_reported(tmp_path):
    result = run_inspect(tmp_path, [make_logon("Al", domain="CORP"), make_logon("PC7$"), make_logon("Not Available")])
    assert result.returncode == 0
    assert json.loads(result.stdout) == {
        **{"time": "2025-03-03T08:15:01.123456Z", "person": "al", "activity": "logon", "host": None, "target": None},
        **{"bytes": 0, "count": 1, "domain": "corp", "account": "CORP\\Al", "source": "app.auth"},
        **{"inferred": False, "detail": None},
    }
    assert "1 skipped: machine account" in " ".join(result.stderr.split())


def test_no_accepted_event_is_a_failure_whose_log_text_is_escaped(tmp_path):
    result = run_inspect(tmp_path, [make_logon("SYSTEM", dataset="[/red]\x1b[2J")])
    assert (result.returncode, result.stdout) == (1, "")
    assert "[/red]\\x1b[2J 1 skipped: service account" in " ".join(result.stderr.split())
    assert "No event was understood" in result.stderr


def test_a_closed_pipe_exits_without_an_error(tmp_path):
    path = write_events(tmp_path, [make_logon("al")])
    with subprocess.Popen([*COMMAND, path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)

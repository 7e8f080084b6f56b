import json
from datetime import UTC, datetime

import pytest
from structlog.testing import capture_logs

from molehill.detectors.labels import Incident, read_incidents
from molehill.errors import InputError
from support.cert import iter_ecs_events
from support.normalization import count_outcomes, get_sorted_rows, read_batch

ROW_PREFIX = "{1},03/04/2010 08:00:00,ABC0001,PC-1"
HEADER_PREFIX = "id,date,user,pc"
RELEASE_4_FILES = {
    "logon.csv": f"{HEADER_PREFIX},activity\n{ROW_PREFIX},Logon\n{ROW_PREFIX},Logoff\n",
    "device.csv": f"{HEADER_PREFIX},activity\n{ROW_PREFIX},Connect\n{ROW_PREFIX},Disconnect\n",
    "file.csv": f"{HEADER_PREFIX},filename,content\n{ROW_PREFIX},A.doc,secret words\n",
    "http.csv": f"{HEADER_PREFIX},url,content\n{ROW_PREFIX},http://a.example/secret,secret words\n",
    "email.csv": f"{HEADER_PREFIX},to,cc,bcc,from,size,attachments,content\n"
    f"{ROW_PREFIX},Z@b.example;a@b.example,,c@d.example,Me@Corp.example,70,0,secret\n",
    "psychometric.csv": "employee_name,user_id,O\nA B,ABC0001,1\n",
    "LDAP/2010-01.csv": "employee_name,user_id\nA B,ABC0001\n",
}
RELEASE_6_FILES = {
    "device.csv": f"{HEADER_PREFIX},file_tree,activity\n{ROW_PREFIX},R:\\;R:\\a,Connect\n",
    "http.csv": f'{HEADER_PREFIX},url,activity,content\n{ROW_PREFIX},http://a.example/,WWW Upload,"a, ""b"""\n',
    "email.csv": f"{HEADER_PREFIX},to,cc,bcc,from,activity,size,attachments,content\n"
    f"{ROW_PREFIX},a@b.example,,,me@corp.example,Send,7,C:\\a(1),\n{ROW_PREFIX},me@corp.example,,,a@b.example,View,7,,\n",
    "file.csv": f"{HEADER_PREFIX},filename,activity,to_removable_media,from_removable_media,content\n"
    f"{ROW_PREFIX},1,File Open,False,True,\n{ROW_PREFIX},2,File Copy,True,False,\n{ROW_PREFIX},3,File "
    "Copy,False,True,\n"
    f"{ROW_PREFIX},4,File Delete,False,True,\n",
    "decoy_file.csv": "decoy_filename,pc\nC:\\a,PC-1\n",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode(errors="surrogateescape"))
    return directory


def test_release_4_gives_activity_without_content(tmp_path):
    activity = read_batch(write_files(tmp_path, RELEASE_4_FILES)).activity
    assert sorted(activity.select("source", "activity", "target", "detail", "bytes").rows()) == [
        ("cert.device", "device_connect", None, None, 0),
        ("cert.device", "device_disconnect", None, None, 0),
        ("cert.email", "email_sent", "a@b.example;c@d.example;z@b.example", "corp.example", 70),
        ("cert.file", "file_to_device", "A.doc", None, 0),
        ("cert.http", "web", "a.example", None, 0),
        ("cert.logon", "logoff", None, None, 0),
        ("cert.logon", "logon", None, None, 0),
    ]
    common_columns = activity.select("time", "account", "host").unique().rows()
    assert common_columns == [(datetime(2010, 3, 4, 8, tzinfo=UTC), "ABC0001", "PC-1")]


def test_release_6_distinguishes_reading_from_sending_and_copying(tmp_path):
    assert set(read_batch(write_files(tmp_path, RELEASE_6_FILES)).activity.select("activity", "target").rows()) == {
        ("device_connect", None),
        ("web", "a.example"),
        ("email_sent", "a@b.example"),
        ("email_read", None),
        ("file_access", "1"),
        ("file_to_device", "2"),
        ("file_write", "3"),
        ("file_delete", "4"),
    }


@pytest.mark.parametrize("files", [RELEASE_4_FILES, RELEASE_6_FILES])
def test_the_same_logs_as_ecs_give_the_same_activity(tmp_path, files):
    directory = write_files(tmp_path / "cert", files)
    (tmp_path / "ecs.ndjson").write_text("\n".join(map(json.dumps, iter_ecs_events(directory))))
    assert get_sorted_rows(read_batch(tmp_path / "ecs.ndjson")) == get_sorted_rows(read_batch(directory))


@pytest.mark.parametrize("date", ["3/4/2010 8:00", "2010-03-04 08:00:00", "04.03.2010 08:00"])
def test_a_renamed_log_saved_by_a_spreadsheet_reads_the_same(tmp_path, date):
    csv_text = RELEASE_4_FILES["device.csv"].replace("03/04/2010 08:00:00", date).replace(",", ";").upper()
    write_files(tmp_path, {"device.csv": RELEASE_4_FILES["device.csv"], "usb.csv": csv_text})
    assert get_sorted_rows(read_batch(tmp_path / "usb.csv")) == get_sorted_rows(read_batch(tmp_path / "device.csv"))


def test_dates_with_the_day_first_are_refused(tmp_path):
    with pytest.raises(InputError, match="'25/03/2010 08:00:00' has the day first"):
        read_batch(write_files(tmp_path, {"logon.csv": RELEASE_4_FILES["logon.csv"].replace("03/04", "25/03", 1)}))


def test_malformed_rows_are_reported_by_line(tmp_path):
    malformed_rows = [
        "cut,short",
        "",
        f"{ROW_PREFIX},Reboot",
        "{1},13/45/2010 08:00:00,A,PC-1,Logon",
        f"{ROW_PREFIX}\udcff,Logon",
    ]
    with capture_logs() as logs:
        batch = read_batch(
            write_files(tmp_path, {"logon.csv": RELEASE_4_FILES["logon.csv"] + "\n".join(malformed_rows)})
        )
    assert count_outcomes(batch) == {"understood": 2, "a broken line": 3, "no readable time": 1}
    assert sorted(log["line"] for log in logs) == [4, 6, 7, 8]


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_log_without_rows_is_empty(tmp_path, end):
    assert count_outcomes(read_batch(write_files(tmp_path, {"logon.csv": f"{HEADER_PREFIX},activity{end}"}))) == {}


def test_answers_name_the_insider_and_the_accounts_taken_over(tmp_path):
    assert read_incidents(tmp_path) is None
    answers = {
        "answers/insiders.csv": "dataset,scenario,details,user,start,end\n"
        "4.2,3,a.csv,ABC0001,03/04/2010 08:00:00,3/5/2010 9:00:00\n",
        "answers/r4.2-3/a.csv": f"logon,{ROW_PREFIX}\nlogon,{{2}},03/05/2010 07:00:00,BOS0001,PC-2\n"
        "logon,{3},03/05/2010 08:00:00,BOS0001,PC-2\n",
    }
    start, end, takeover_time = (datetime(2010, 3, day, hour, tzinfo=UTC) for day, hour in ((4, 8), (5, 9), (5, 7)))
    assert read_incidents(write_files(tmp_path, answers)) == [
        Incident("3", "abc0001", start, end, {"bos0001": takeover_time})
    ]


def test_a_size_with_a_thousands_separator_is_parsed(tmp_path):
    csv_text = RELEASE_4_FILES["email.csv"].replace(",70,", ',"20.772",')
    assert read_batch(write_files(tmp_path, {"email.csv": csv_text})).activity["bytes"].to_list() == [20772]

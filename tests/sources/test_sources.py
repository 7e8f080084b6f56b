"""Edge cases of each log source, on synthetic events."""

import pytest

from support.normalization import assert_normalizes_to, count_outcomes, read_batch

SID = "S-1-5-21-1-2-3-1001"
ANN = "ann@corp.example"


def make_event_factory(dataset, **defaults):
    """Return a function that builds events of `dataset`. In keyword names, `__` stands for a dot."""
    return lambda **fields: (
        {"event.dataset": dataset} | {name.replace("__", "."): value for name, value in (defaults | fields).items()}
    )


def expect_activity(activity, account, **columns):
    return {"activity": activity, "account": account, **columns}


def make_subject(name, sid=SID, **fields):
    return {"SubjectUserName": name, "SubjectDomainName": "CORP", "SubjectUserSid": sid, **fields}


windows_event = make_event_factory("system.security", host__name="pc1")
ANN_USER = {"name": "ann", "domain": "CORP", "id": SID}
sysmon_event = make_event_factory(
    "windows.sysmon_operational", host__name="pc1", user__id="S-1-5-18", file__path="C:\\Users\\ann\\a.txt"
)
linux_event = make_event_factory("system.auth", host__hostname="srv", user__name="ann")
device_event = make_event_factory(
    "endpoint.events.device", host__name="pc1", user={"name": "SYSTEM", "domain": "NT AUTHORITY"}
)
defend_file_event = make_event_factory("endpoint.events.file", user=ANN_USER, event__action="creation", file__size=7)
okta_event = make_event_factory("okta.system", okta__actor={"alternate_id": ANN, "type": "User"}, user__name="ann")
entra_event = make_event_factory(
    "azure.signinlogs", user__id="8a4d", azure__signinlogs__properties__user_principal_name=ANN
)
o365_event = make_event_factory(
    "o365.audit", user__id=ANN, host__name="tenant.example", event__category="web", event__outcome="success"
)
trace_event = make_event_factory(
    "microsoft_exchange_online_message_trace.log", email__from__address=ANN, user__name="bob"
)
drive_event = make_event_factory(
    "google_workspace.drive", source__user__email=ANN, file={"name": "plan", "owner": "bob"}
)
google_event = make_event_factory("google_workspace.login", source__user__email=ANN)
gmail_event = make_event_factory(
    "google_workspace.gmail", email__from__address=[ANN], email__to__address=["x@out.example"]
)
zscaler_event = make_event_factory(
    "zscaler_zia.web", user__email=ANN, source__user__name="admin", url__domain="a.example"
)
panos_event = make_event_factory("panw.panos", source__user__name="ann", event__outcome="success", source__bytes=9)
PRINT_JOB = {"Param2": "plan.docx", "Param3": "ann", "Param4": "\\\\PC1", "Param7": "512"}
badge_event = make_event_factory("acme.badge", user__name="ann", host__name="controller", observer__name="Door 3")

EDGE_CASES = {
    "a Windows logon is the target's, not the subject's": (
        windows_event(
            event__code="4624",
            user=ANN_USER,
            winlog__logon__type="Interactive",
            winlog__event_data=make_subject("PC1$", "S-1-5-18"),
        ),
        expect_activity("logon", "CORP\\ann", sid=SID, host="pc1"),
    ),
    "a Windows logon may lack a domain": (
        windows_event(event__code="4624", user__name="ann"),
        expect_activity("logon", "ann"),
    ),
    "a network logon is not an interactive logon": (
        windows_event(event__code="4624", user=ANN_USER, winlog__logon__type="Network"),
        "network or service",
    ),
    "a service logon is known by its number too": (
        windows_event(event__code=4624, user=ANN_USER, winlog__event_data__LogonType="5"),
        "network or service",
    ),
    "a Kerberos ticket is not an interactive logon": (windows_event(event__code="4768", user=ANN_USER), "ticket"),
    "a failed Kerberos logon has no host": (
        windows_event(event__code="4771", user=ANN_USER),
        expect_activity("logon_failed", "CORP\\ann", host=None),
    ),
    "an account change is the administrator's": (
        windows_event(event__code="4724", user=ANN_USER, user__target__name="bob"),
        expect_activity("account_change", "CORP\\ann", target="bob", host=None),
    ),
    "a lockout is not user activity": (
        windows_event(event__code="4740", user__name="DC1$", user__target__name="ann"),
        "lockout",
    ),
    "a cleared log names its subject": (
        windows_event(event__code="1102", winlog__user_data=make_subject("ann")),
        expect_activity("audit_clear", "CORP\\ann"),
    ),
    "4663 has only raw fields": (
        windows_event(event__code="4663", winlog__event_data=make_subject("ann", ObjectName="D:\\a", AccessMask="0x1")),
        expect_activity("file_access", "CORP\\ann", target="D:\\a", sid=SID),
    ),
    "4663 on removable storage is a copy": (
        windows_event(
            event__code="4663",
            winlog__task="Removable Storage",
            winlog__event_data=make_subject("ann", AccessMask="0x2"),
        ),
        expect_activity("file_to_device", "CORP\\ann", host="pc1"),
    ),
    "old Winlogbeat names only the channel": (
        {"winlog.channel": "Security", "event.code": "4647", "user": ANN_USER},
        expect_activity("logoff", "CORP\\ann"),
    ),
    "a forwarded event goes by its channel": (
        make_event_factory("windows.forwarded")(winlog__channel="Security", event__code="4624", user=ANN_USER),
        expect_activity("logon", "CORP\\ann", source="windows.forwarded"),
    ),
    "a print job comes from the client, not the server": (
        make_event_factory("winlog.winlog")(
            winlog__channel="Microsoft-Windows-PrintService/Operational",
            event__code="307",
            host__name="spool",
            winlog__user_data=PRINT_JOB,
        ),
        expect_activity("print", "ann", host="PC1", target="plan.docx", bytes=512),
    ),
    "Sysmon's SID is not the actor's": (
        sysmon_event(event__code="23", user__name="ann"),
        expect_activity("file_delete", "ann", sid=None),
    ),
    "Sysmon without a user is attributed by host": (
        sysmon_event(event__code="11"),
        expect_activity("file_write", None, host="pc1", inferred=True),
    ),
    "what the system writes is not attributed by host": (
        sysmon_event(event__code="11", user__name="SYSTEM"),
        expect_activity("file_write", "SYSTEM"),
    ),
    "a browser's cache is not a person's file": (
        sysmon_event(event__code="23", file__path="C:\\Users\\ann\\AppData\\Local\\B\\1"),
        "programs keep",
    ),
    "sudo has no action": (
        linux_event(process__name="sudo", user__effective__name="root"),
        expect_activity("privilege_use", "ann", target="root"),
    ),
    "a sudo session is not a second use": (
        linux_event(process__name="sudo", event__action="logged-on", user__effective__name="root"),
        "detail",
    ),
    "an SSH logon goes by its outcome": (
        linux_event(event__action="ssh_login", event__outcome="failure"),
        expect_activity("logon_failed", "ann", host="srv"),
    ),
    "useradd names the new account": (
        linux_event(process__name="useradd", event__category="iam", event__type="creation"),
        "not who changed it",
    ),
    "a mount is attributed by host, and a volume's size is no copy": (
        device_event(event__action=["mount"], volume={"removable": True, "size": 99}),
        expect_activity("device_connect", None, host="pc1", bytes=0),
    ),
    "a fixed disk is no device": (
        device_event(event__action=["mount"], volume={"removable": False, "bus_type": "Sata"}),
        "not a removable",
    ),
    "a file on the USB bus is a copy": (
        defend_file_event(file__Ext__device__bus_type="Usb"),
        expect_activity("file_to_device", "CORP\\ann", bytes=7),
    ),
    "a file without a bus is no copy": (defend_file_event(), expect_activity("file_write", "CORP\\ann")),
    "a package update is not a user's deletion": (
        defend_file_event(user={"name": "root"}, event__action="deletion", file__path="/usr/lib/libssl.so.3"),
        "programs keep for themselves",
    ),
    "root's deletion of data counts": (
        defend_file_event(user={"name": "root"}, event__action="deletion", file__path="/var/lib/mysql/orders.ibd"),
        expect_activity("file_delete", "root"),
    ),
    "a Defend logon is the effective user's": (
        make_event_factory("endpoint.events.security")(
            event__action="log_on", user=ANN_USER, user__effective__name="bob"
        ),
        expect_activity("logon", "bob", sid=None),
    ),
    "Okta's actor is its alternate id": (
        okta_event(event__action="user.session.start", source__geo__country_iso_code="DE"),
        expect_activity("logon", ANN, detail="DE"),
    ),
    "an Okta policy check is no second logon": (
        okta_event(event__action="policy.evaluate_sign_on", event__category="authentication"),
        "a step",
    ),
    "staying signed in is no failure": (
        entra_event(event__outcome="failure", azure__signinlogs__properties__status__error_code=50140),
        "not a failure",
    ),
    "a wrong password in Entra is one": (
        entra_event(event__outcome="failure", azure__signinlogs__result_type="50126"),
        expect_activity("logon_failed", ANN),
    ),
    "a renewed token is no logon": (entra_event(azure__signinlogs__properties__is_interactive=False), "background"),
    "UserLoginFailed fails whatever its outcome": (
        o365_event(event__action="UserLoginFailed"),
        expect_activity("logon_failed", ANN),
    ),
    "a tenant is no host, and a download no web request": (
        o365_event(event__action="FileDownloaded", o365__audit__FileSizeBytes=5),
        expect_activity("cloud_download", ANN, host=None, bytes=5),
    ),
    "an anonymous link is outside": (
        o365_event(event__action="AnonymousLinkCreated"),
        expect_activity("file_share_outside", ANN),
    ),
    "a guest is outside": (
        o365_event(event__action="SharingSet", o365__audit__TargetUserOrGroupType="Guest"),
        expect_activity("file_share_outside", ANN),
    ),
    "a member is inside": (
        o365_event(event__action="SharingSet", o365__audit__TargetUserOrGroupType="Member"),
        expect_activity("file_share", ANN),
    ),
    "a mailbox's owner is not its reader": (
        o365_event(event__action="MailItemsAccessed", user__email="boss@corp.example"),
        expect_activity("email_read", ANN, target="boss@corp.example"),
    ),
    "system activity is not the owner's": (
        o365_event(event__action="MailItemsAccessed", user__id="S-1-5-18", user__email=ANN),
        "done by Microsoft",
    ),
    "a forwarding rule says where to": (
        o365_event(event__action="New-InboxRule", o365__audit__Parameters={"ForwardTo": "X@out.example"}),
        expect_activity("email_rule", ANN, target="x@out.example"),
    ),
    "a rule that only files mail is none": (o365_event(event__action="New-InboxRule"), "forwards nothing"),
    "a DLP match is the sender's, though it is an alert": (
        o365_event(event__action="DlpRuleMatch", event__kind="alert", user__id="DlpAgent", source__user__email=ANN),
        expect_activity("dlp_match", ANN),
    ),
    "inbound mail is not sent by its recipient": (trace_event(email__direction="inbound"), "mail received"),
    "traced mail is the sender's": (
        trace_event(email__direction="outbound", event__outcome="Delivered", email__attachments__file__size=8),
        expect_activity("email_sent", ANN, bytes=8),
    ),
    "a Drive file's owner is not the actor": (
        drive_event(event__action="download"),
        expect_activity("cloud_download", ANN, target="plan"),
    ),
    "Drive says when access goes outside": (
        drive_event(event__action="change_user_access", google_workspace__drive__visibility_change="external"),
        expect_activity("file_share_outside", ANN),
    ),
    "a Google challenge is no failed logon": (
        google_event(event__action="login_challenge", event__outcome="failure"),
        "a step",
    ),
    "Gmail's inbound mail is in the same stream": (
        gmail_event(google_workspace__gmail__event_info__mail_event_type=2),
        "mail received",
    ),
    "Gmail's sender is a list": (
        gmail_event(google_workspace__gmail__event_info__mail_event_type=1),
        expect_activity("email_sent", ANN, target="x@out.example"),
    ),
    "Zscaler's None is nothing, and a download is not sent": (
        zscaler_event(zscaler_zia__web__dlp__engine="None", http={"request": {"bytes": 6}, "response": {"bytes": 900}}),
        expect_activity("web", ANN, bytes=6),
    ),
    "Squid's size is a download, and CONNECT has only a host": (
        make_event_factory("squid.log")(user__name="ann", source__bytes=900, url__original="a.example:443"),
        expect_activity("web", "ann", bytes=0, target="a.example"),
    ),
    "a denied flow sent nothing": (
        panos_event(event__action="flow_denied", event__type=["allowed", "denied"]),
        "stopped",
    ),
    "a flow is counted at its end": (
        panos_event(event__action="flow_terminated"),
        expect_activity("web", "ann", bytes=9),
    ),
    "a URL log is browsing, though it is an alert": (
        panos_event(event__action="url_filtering", event__kind="alert", url__original="a.example/b?c"),
        expect_activity("web", "ann", target="a.example"),
    ),
    "a clone is no web request": (
        make_event_factory("github.audit")(
            event__action="git.clone", event__category=["configuration", "web"], user__name="ann-gh", github__repo="o/r"
        ),
        expect_activity("repo_clone", "ann-gh", target="o/r"),
    ),
    "Slack's entity is the target": (
        make_event_factory("slack.audit")(
            event__action="user_deactivated", user__email=ANN, slack__audit__entity__email="bob@corp.example"
        ),
        expect_activity("account_change", ANN, target="bob@corp.example"),
    ),
    "Box's host is the collector": (
        make_event_factory("box_events.events")(
            event__action="DOWNLOAD", box__created_by__login=ANN, host__name="agent", user__effective__name="Ann A."
        ),
        expect_activity("cloud_download", ANN, host=None),
    ),
    "a door is no host": (
        badge_event(event__outcome="success"),
        expect_activity("badge_entry", "ann", target="Door 3", host=None),
    ),
    "a refused badge is no entry": (badge_event(event__action="access_denied"), "stayed shut"),
}


@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_an_edge_case_normalizes_to_the_expected_account_and_activity(edge_case):
    assert_normalizes_to(*EDGE_CASES[edge_case])


@pytest.mark.parametrize(
    ("dataset", "event_count", "activities"),
    [
        ("azure.signinlogs", 3, {"logon"}),
        ("endpoint.events.device", 1, {"device_connect"}),
        ("google_workspace.login", 14, {"logon", "logon_failed", "logoff"}),
        ("okta.system", 5, {"logon", "logoff"}),
        ("panw.panos", 435, {"logon", "web"}),
        ("squid.log", 101, {"web"}),
        ("system.auth", 125, {"logon", "logon_failed", "privilege_use"}),
        ("winlogbeat.security", 117, {"logon", "logon_failed", "privilege_use", "account_change", "audit_clear"}),
        ("winlogbeat.sysmon", 200, {"file_delete"}),
    ],
)
def test_elastic_samples_are_counted_and_normalized(shared, dataset, event_count, activities):
    batch = read_batch(shared / "elastic/ecs" / dataset)
    assert sum(count_outcomes(batch).values()) == event_count
    assert set(batch.activity["activity"]) == activities

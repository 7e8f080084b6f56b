title: Windows Security
datasets: [system.security, windows.security, winlogbeat.security, Security]
# The subject acted. On account changes some versions put the affected account in user.name, and 4663 has no user.name.
account:
  - winlog.event_data.SubjectDomainName\winlog.event_data.SubjectUserName
  - winlog.user_data.SubjectDomainName\winlog.user_data.SubjectUserName
  - user.domain\user.name
  - winlog.event_data.SubjectUserName
  - winlog.user_data.SubjectUserName
  - user.name
sid: [winlog.event_data.SubjectUserSid | sid, winlog.user_data.SubjectUserSid | sid, user.id | sid]
host: &computer [winlog.computer_name, host.name]

activities:
  # Here the subject is the machine that let somebody in.
  logon: &session
    account:
      - user.domain\user.name
      - winlog.event_data.TargetDomainName\winlog.event_data.TargetUserName
      - user.name
      - winlog.event_data.TargetUserName
    sid: [winlog.event_data.TargetUserSid | sid, user.id | sid]
    detail: source.geo.country_iso_code
  logon_failed: *session
  logoff: *session
  # These are mostly logged by a file server or a domain controller, at which nobody sits.
  file_access: &file {host: [], target: &object [winlog.event_data.ObjectName, file.path]}
  file_write: *file
  file_delete: *file
  account_change:
    host: []
    target: [user.target.name, group.name, winlog.event_data.TargetUserName, winlog.event_data.NewTargetUserName]

rules:
  - when:
      - {event.code: 4625, winlog.logon.type: &unattended [Network, NetworkCleartext, Batch, Service, NewCredentials, System]}
      - {event.code: 4625, winlog.event_data.LogonType: &unattended_numbers [0, 3, 4, 5, 8, 9]}
      - {event.code: 4771}
      - {event.code: [4768, 4776], event.outcome: failure}
    activity: logon_failed
    host: []
    target: *computer
  - {when: {event.code: 4625}, activity: logon_failed}
  - when:
      - {event.code: [4624, 4634], winlog.logon.type: *unattended}
      - {event.code: [4624, 4634], winlog.event_data.LogonType: *unattended_numbers}
    skip: "a network or service logon, not a person at the machine"
  - {when: {event.code: [4768, 4769, 4770, 4776]}, skip: "a ticket or credential check, not a person at the machine"}
  - {when: {event.code: 4624}, activity: logon}
  - when: [{event.code: 4634, winlog.logon.type: Unlock}, {event.code: 4634, winlog.event_data.LogonType: 7}]
    skip: the end of an unlock, not of a session
  - {when: {event.code: [4634, 4647]}, activity: logoff}

  - {when: {event.outcome: failure}, skip: the act failed}
  - when: [{event.code: 1102}, {event.code: 4719, winlog.event_data.AuditPolicyChanges: ["*%%8448*", "*%%8450*", "*removed*"]}]
    activity: audit_clear
  - {when: {event.code: 4648}, activity: privilege_use, target: winlog.event_data.TargetUserName}
  - {when: {event.code: [4672, 4673, 4674]}, activity: privilege_use, target: winlog.event_data.PrivilegeList}
  - {when: {event.code: 4723}, skip: a change of one's own password}
  - {when: {event.code: 4740}, skip: "a lockout, which the machine does"}
  - when:
      event.code: [4704, 4705, 4706, 4707, 4713, 4716, 4717, 4718, 4719, "472?", "473?", "474?", "475?", 4760, 4761, 4762, 4763, 4764, 4767, 4781]
    activity: account_change

  - {when: {event.code: 6416, winlog.event_data.DeviceId: "USBSTOR*"}, activity: device_connect, by_host: true, target: winlog.event_data.DeviceId}
  - {when: {event.code: 4663, winlog.event_data.ObjectType: "*"}, unless: {winlog.event_data.ObjectType: File}, skip: not a file}
  - when: {event.code: 4663, winlog.task: Removable Storage, winlog.event_data.AccessMask: &write [0x2, 0x4, 0x6]}
    activity: file_to_device
    target: *object
  - {when: {event.code: 4663, winlog.event_data.AccessMask: 0x10000}, activity: file_delete}
  - {when: {event.code: 4663, winlog.event_data.AccessMask: *write}, activity: file_write}
  - when: {event.code: 4663, winlog.event_data.AccessMask: [0x8, 0x10, 0x80, 0x100, 0x20000, 0x40000, 0x80000]}
    skip: touches only a file's attributes
  - {when: {event.code: 4663}, activity: file_access}
  - when: {event.code: 5145}
    unless: {winlog.event_data.ShareName: ['*\IPC$', '*\SYSVOL', '*\NETLOGON']}
    activity: file_access
    target: winlog.event_data.ShareName / winlog.event_data.RelativeTargetName

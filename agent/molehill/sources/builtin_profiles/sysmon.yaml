title: Sysmon
datasets: [windows.sysmon_operational, windows.sysmon, winlogbeat.sysmon, sysmon, Microsoft-Windows-Sysmon/Operational]
# user.id is that of Sysmon's own service, whoever acted.
account: [user.domain\user.name, user.name, winlog.event_data.User]
host: [winlog.computer_name, host.name]
target: file.path

rules:
  - {unless: {event.code: [11, 23, 26]}, skip: "a process, network or registry event"}
  - when: {file.path: ['?:\Windows\*', '?:\Program Files*', '?:\ProgramData\*', '*\AppData\*']}
    unless: {file.path: '*\AppData\Local\Temp\*'}
    skip: a file that programs keep for themselves
  - {when: [{event.code: 11, user.name: "*"}, {event.code: 11, winlog.event_data.User: "*"}], activity: file_write}
  - {when: {event.code: 11}, activity: file_write, by_host: true}
  - {activity: file_delete}

title: Windows print server
datasets: [Microsoft-Windows-PrintService/Operational, "*printservice*"]
aggregate: false

rules:
  # The event's own host is the print server.
  - when: {event.code: 307}
    activity: print
    account: [winlog.user_data.Param3, winlog.event_data.Param3]
    host: [winlog.user_data.Param4 | machine, winlog.event_data.Param4 | machine]
    target: [winlog.user_data.Param2, winlog.event_data.Param2]
    bytes: [winlog.user_data.Param7, winlog.event_data.Param7]

title: Forwarded and custom Windows event logs, which mix channels
datasets: [windows.forwarded, "winlog.*", ForwardedEvents]

rules:
  - {when: {winlog.channel: Security}, use: windows_security}
  - {when: {winlog.channel: Microsoft-Windows-Sysmon/Operational}, use: sysmon}
  - {when: {winlog.channel: Microsoft-Windows-PrintService/Operational}, use: windows_print}

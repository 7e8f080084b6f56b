title: Plants a keylogger on a colleague's machine, then mails from their account
source: Scenario 3 of the Insider Threat Test Dataset (CERT, Carnegie Mellon University).
attack: [T1056.001, T1091, T1078]
harm: sabotage
days: 2
needs: [logon, device_connect]
scenes:
  - last: 1
    acts:
      - {do: web, count: 5, target: hacking_tools}
      - {do: device_connect, fixed: true}
      - {do: file_to_device, target: program, fixed: true}
  - last: 1
    when: evening
    where: colleague
    acts:
      - {do: device_connect, fixed: true}
  - first: 2
    when: evening
    where: colleague
    account: colleague
    acts:
      - {do: email_sent, count: 10}

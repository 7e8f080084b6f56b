title: Signs in to colleagues' machines now and then, and mails finds home
source: >-
  Scenario 4 of the Insider Threat Test Dataset (CERT, Carnegie Mellon University): searching another's machine and
  mailing files home, over months.
attack: [T1078, T1005, T1048]
harm: misuse
days: 20
needs: [logon]
scenes:
  - sittings: 0.5
    scales: sittings
    where: colleagues
    acts:
      - {do: file_access, count: 10, target: others}
      - {do: email_sent, target: private, size: 10}

title: Goes through colleagues' machines in one evening
source: Scenario 4 of the Insider Threat Test Dataset (CERT, Carnegie Mellon University), in one evening.
attack: [T1078, T1005]
harm: misuse
days: 1
needs: [logon]
scenes:
  - sittings: 5
    scales: sittings
    when: evening
    where: colleagues
    acts:
      - {do: file_access, count: 15, target: others}

title: An outsider raids a stolen account for two nights
source: >-
  Uber (2022), where an outsider with a contractor's password tried to sign in until one attempt was approved, then
  went through internal systems.
attack: [T1078, T1114.003, T1530]
days: 2
needs: [logon]
scenes:
  - last: 1
    when: night
    where: unknown
    acts:
      - {do: logon_failed, count: 6, fixed: true}
      - {do: email_rule, target: private, fixed: true}
  - when: night
    where: unknown
    acts:
      - {do: file_access, count: 60, usual: 3, target: others}
      - {do: cloud_download, count: 60, usual: 3, target: others}
      - {do: email_sent, count: 10, usual: 1, target: private, size: 10}

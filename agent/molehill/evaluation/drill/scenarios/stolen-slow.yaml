title: An outsider drops in on a stolen account, for a month
source: >-
  Nortel, where outsiders with seven executives' passwords downloaded papers and mail for years (reported in 2012).
attack: [T1078, T1213, T1030]
days: 20
needs: [logon]
scenes:
  - sittings: 0.3
    scales: sittings
    when: night
    where: unknown
    acts:
      - {do: file_access, count: 10, target: others}
      - {do: cloud_download, count: 10, target: others}
      - {do: email_sent, target: private, size: 10}

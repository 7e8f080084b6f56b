title: An administrator lets themselves into others' mail and files, for a month
source: >-
  A Yahoo engineer (2019) who used access at work to get into about 6,000 accounts, colleagues' among them.
attack: [T1078, T1098, T1114.002]
harm: misuse
days: 20
who: privilege_use
needs: [privilege_use]
scenes:
  - sittings: 0.6
    acts:
      - {do: privilege_use, count: 4, usual: 1}
      - {do: account_change, count: 2, usual: 0.5, target: others}
      - {do: email_read, count: 3, target: others}
      - {do: file_access, count: 10, target: others}

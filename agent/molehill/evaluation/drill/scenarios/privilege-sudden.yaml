title: An administrator takes over accounts in one night and clears the log
source: >-
  San Francisco's city network (2008), whose administrator locked all others out; in the Ubiquiti case (2020), logs
  were altered to hide the theft.
attack: [T1098, T1531, T1070]
harm: sabotage
days: 1
who: privilege_use
needs: [privilege_use]
scenes:
  - when: night
    acts:
      - {do: privilege_use, count: 15, usual: 3}
      - {do: account_change, count: 15, usual: 5, target: others}
      - {do: audit_clear, fixed: true}

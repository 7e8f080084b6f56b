title: Wipes shared folders in one evening
source: >-
  A New York credit union (2021), where a dismissed employee deleted over 20,000 files in 40 minutes.
attack: [T1485]
harm: sabotage
days: 1
needs: [file_delete]
scenes:
  - when: evening
    acts:
      - {do: file_delete, count: 1000, usual: 50, target: others}

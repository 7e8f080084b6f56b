title: Alters and deletes other people's files, for a month
source: ATT&CK's stored data manipulation and data destruction, in amounts that could pass for accidents.
attack: [T1565.001, T1485]
harm: sabotage
days: 20
needs: [file_delete]
scenes:
  - sittings: 0.5
    acts:
      - {do: file_write, count: 10, usual: 1, target: others}
      - {do: file_delete, count: 20, usual: 3, target: others}

title: Prints a stack of documents after work
source: ATT&CK's exfiltration over a physical medium, with paper as the medium.
attack: [T1052]
days: 2
needs: [print]
scenes:
  - when: evening
    acts:
      - {do: print, count: 40, usual: 10, size: 3}

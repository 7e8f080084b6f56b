title: Takes some printouts home, for a month
source: >-
  The Boeing espionage case (2009): about 300,000 pages, gathered over decades, were found at an engineer's home.
attack: [T1052, T1030]
days: 20
needs: [print]
scenes:
  - sittings: 0.6
    acts:
      - {do: print, count: 8, usual: 2, size: 3}

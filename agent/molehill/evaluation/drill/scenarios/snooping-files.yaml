title: Reads other departments' files, for a month
source: >-
  The DuPont case (2005): in five months a scientist opened about 16,700 documents, largely outside their field and 15
  times as many as the next reader.
attack: [T1039, T1213, T1083]
harm: misuse
days: 20
needs: [file_access]
scenes:
  - sittings: 0.8
    acts:
      - {do: file_access, count: 50, usual: 2, target: others}

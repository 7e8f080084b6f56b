title: Downloads a cloud drive in one day
source: >-
  The Waymo case (2015): an engineer downloaded about 14,000 files in a day, and more from the company's cloud drive,
  before leaving.
attack: [T1530, T1213]
days: 1
needs: [cloud_download]
scenes:
  - sittings: 2
    acts:
      - {do: cloud_download, count: 250, usual: 10, target: others}

title: Uploads to a private cloud account, for a month
source: >-
  The 2024 indictment of a Google engineer, said to have uploaded over 500 confidential files to a private cloud
  account during a year.
attack: [T1567.002, T1030]
days: 20
needs: [web]
scenes:
  - sittings: 0.6
    acts:
      - {do: cloud_download, count: 8, usual: 1, target: others}
      - {do: web, count: 8, target: file_sharing, megabytes: 2}

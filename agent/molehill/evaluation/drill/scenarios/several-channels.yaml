title: Takes a little by each of several channels, for a month
source: >-
  A DuPont chemist's case (2010), in which one secret left both by mail and on a USB drive; the amounts follow ATT&CK's
  transfer size limits.
attack: [T1030, T1052.001, T1048, T1567.002]
days: 20
needs: [file_to_device, email_sent, print, cloud_download, web]
at_least: 2
scenes:
  - sittings: 0.4
    acts:
      - {do: device_connect, fixed: true}
      - {do: file_to_device, count: 8, usual: 1}
  - sittings: 0.4
    acts:
      - {do: email_sent, count: 2, usual: 0.2, target: private, size: 10}
  - sittings: 0.4
    acts:
      - {do: print, count: 4, usual: 1}
  - sittings: 0.4
    acts:
      - {do: cloud_download, count: 8, usual: 1, target: others}
  - sittings: 0.4
    acts:
      - {do: web, count: 3, target: file_sharing, megabytes: 2}

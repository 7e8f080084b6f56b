title: Fills a USB drive on one working day
source: >-
  Yahoo's 2022 suit against a departing researcher, said to have downloaded about 570,000 pages before leaving.
attack: [T1052.001]
days: 1
needs: [file_to_device, device_connect]
at_least: 1
scenes:
  - sittings: 2
    acts:
      - {do: device_connect, fixed: true}
      - {do: file_to_device, count: 150, usual: 10}

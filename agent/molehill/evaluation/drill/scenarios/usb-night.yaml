title: Comes back at night to copy to USB
source: Scenario 1 of the Insider Threat Test Dataset (CERT, Carnegie Mellon University).
attack: [T1052.001, T1078]
days: 5
needs: [file_to_device, device_connect]
at_least: 1
scenes:
  - sittings: 0.6
    when: night
    acts:
      - {do: device_connect, fixed: true}
      - {do: file_to_device, count: 30, usual: 3}

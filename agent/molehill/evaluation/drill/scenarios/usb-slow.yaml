title: Copies to USB through the last month before leaving
source: >-
  Scenario 2 of the Insider Threat Test Dataset (CERT, Carnegie Mellon University). CERT's case studies place most
  thefts of intellectual property in the last 30 to 60 days of employment.
attack: [T1052.001]
days: 20
needs: [file_to_device, device_connect]
at_least: 1
scenes:
  - sittings: 0.6
    acts:
      - {do: device_connect, count: 2, usual: 1}
      - {do: file_to_device, count: 20, usual: 2}
  - sittings: 0.3
    last: 10
    acts:
      - {do: web, count: 10, target: job_search, fixed: true}

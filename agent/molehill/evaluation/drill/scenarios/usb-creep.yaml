title: Raises USB use a little every day, to poison the baseline
source: >-
  The "boiling frog" attack on a detector that keeps learning: Rubinstein and others, ANTIDOTE, Internet Measurement
  Conference 2009.
attack: [T1052.001, T1030]
days: 40
who: device_connect
needs: [device_connect]
scenes:
  - sittings: 0.8
    creeps: true
    acts:
      - {do: device_connect, count: 3, usual: 1.5}
      - {do: file_to_device, count: 30, usual: 3}

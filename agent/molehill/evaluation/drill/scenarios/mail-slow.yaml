title: Mails a few documents to a private address, for a month
source: >-
  The General Electric turbine case (FBI, 2020), in which an engineer collected over 8,000 files, and calculations
  from them were passed on by mail.
attack: [T1048, T1030]
days: 20
who: email_sent
needs: [email_sent]
scenes:
  - sittings: 0.6
    acts:
      - {do: email_sent, count: 3, usual: 0.3, target: private, size: 10}

title: Mails documents to a private address in the last two days
source: >-
  Shaw and Stock, Behavioral Risk Indicators of Malicious Insider Theft of Intellectual Property (2011): over half of
  such thieves used mail or another network channel, and over half stole within 30 days of leaving.
attack: [T1048]
days: 2
who: email_sent
needs: [email_sent]
scenes:
  - sittings: 2
    acts:
      - {do: email_sent, count: 12, usual: 1, target: private, size: 10}

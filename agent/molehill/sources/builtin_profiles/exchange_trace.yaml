title: Exchange Online message trace
datasets: ["microsoft_exchange_online_message_trace.*"]
aggregate: false

rules:
  # On inbound mail user.name is the recipient.
  - {when: {email.direction: [inbound, external]}, skip: mail received}
  - {unless: {email.direction: [outbound, internal]}, skip: "mail without a direction: give the integration your local domains"}
  - activity: email_sent
    account: email.from.address | address
    target: email.to.address | addresses
    detail: email.from.address | domain
    bytes: email.attachments.file.size  # the size of the whole message

title: Gmail
datasets: [google_workspace.gmail]
aggregate: false

rules:
  # One stream holds every stage of every mail, inbound too. Type 1 is "message sent", and 2 "message received".
  - when: {google_workspace.gmail.event_info.mail_event_type: 1}
    activity: email_sent
    account: email.from.address | address
    target: email.to.address + email.cc.address + email.bcc.address | addresses
    detail: email.from.address | domain
    bytes: google_workspace.gmail.message_info.payload_size
  - when:
      - {google_workspace.gmail.event_info.mail_event_type: 2}
      - {google_workspace.gmail.message_info.source.service: smtp-inbound}
    skip: mail received
  - {skip: a stage of a mail other than its sending}

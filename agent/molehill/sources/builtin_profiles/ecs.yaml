title: Plain ECS
datasets: []  # every source that no other profile claims
account: [user.domain\user.name, user.name, user.email, source.user.name, source.user.email]
sid: user.id | sid
host: [host.name, host.hostname]

activities:
  logon: &logon
    target: service.name
    detail: source.geo.country_iso_code
  logon_failed: *logon
  web:
    target: [url.domain | site, url.full | site, url.original | site, destination.domain | site]
    detail: rule.category | all
    bytes: [http.request.bytes, http.request.body.bytes, source.bytes]
  email_sent:
    account: [user.domain\user.name, user.name, user.email, email.from.address | address]
    target: email.to.address + email.cc.address + email.bcc.address | addresses
    detail: email.from.address | domain
    bytes: [email.size, email.attachments.file.size]
  email_read:
    target: [user.target.email, user.target.name]
  email_rule:
    target: email.to.address | addresses
  device_connect: &device
    target: [device.serial_number, device.id, device.model.name]
  device_disconnect: *device
  file_access: &file
    target: &path [file.path, file.directory / file.name, file.name]
    detail: labels.sensitivity
    bytes: file.size
  file_write: *file
  file_delete: *file
  file_to_device: *file
  cloud_download: *file
  cloud_upload: *file
  file_share: *file
  file_share_outside: *file
  print: *file
  repo_clone: &repository
    target: *path
  repo_delete: *repository
  privilege_use:
    target: [user.effective.name, user.target.name]
  account_change:
    target: [user.target.name, user.target.email, group.name]
  dlp_match:
    target: rule.name
    detail: labels.sensitivity
  badge_entry:
    host: []
    target: observer.name

rules:
  - {when: {event.module: molehill}, skip: written by Molehill}
  - {when: {event.kind: [metric, state, asset, enrichment, pipeline_error, signal]}, skip: not a record of an act}

  # What failed did not happen, and is not counted as if it had.
  - when:
      - {event.action: logon_failed}
      - {event.action: &signing_in [logon, "*log?on", "*login", "*log?in", "logged?in", "*signin", "*sign?in"], event.outcome: &failed [failure, failed, denied]}
      - {event.action: ["log?n?fail*", "fail*log?n", "authentication?fail*"]}
    activity: logon_failed
  - {when: {event.action: web}, activity: web}
  - {when: {event.action: dlp_match}, activity: dlp_match}
  # A web server logs a path, and the name that the client sent whether or not it was accepted.
  - {when: {event.category: web, event.outcome: *failed, url.original: "/*"}, skip: the act failed}
  - when: [{event.outcome: *failed}, {event.type: denied}, {event.action: ["*blocked", "*denied"]}]
    unless: {event.category: [authentication, session, web, network]}
    skip: the act failed

  # An action that is the name of an activity is taken at its word.
  - {when: {event.action: logon}, activity: logon}
  - {when: {event.action: logoff}, activity: logoff}
  - {when: {event.action: email_sent}, activity: email_sent}
  - {when: {event.action: email_read}, activity: email_read}
  - {when: {event.action: email_rule}, activity: email_rule}
  - {when: {event.action: device_connect}, activity: device_connect, by_host: true}
  - {when: {event.action: device_disconnect}, activity: device_disconnect, by_host: true}
  - {when: {event.action: file_access}, activity: file_access}
  - {when: {event.action: file_write}, activity: file_write}
  - {when: {event.action: file_delete}, activity: file_delete}
  - {when: {event.action: file_to_device}, activity: file_to_device, by_host: true}
  - {when: {event.action: cloud_download}, activity: cloud_download}
  - {when: {event.action: cloud_upload}, activity: cloud_upload}
  - {when: {event.action: file_share}, activity: file_share}
  - {when: {event.action: file_share_outside}, activity: file_share_outside}
  - {when: {event.action: [print, printed, "print?job"]}, activity: print}
  - {when: {event.action: repo_clone}, activity: repo_clone}
  - {when: {event.action: repo_delete}, activity: repo_delete}
  - {when: {event.action: privilege_use}, activity: privilege_use}
  - {when: {event.action: account_change}, activity: account_change}
  - {when: {event.action: audit_clear}, activity: audit_clear}
  - {when: {event.action: badge_entry}, activity: badge_entry}

  - when: {process.name: [sshd, sudo, su, useradd, usermod, userdel, groupadd]}
    unless: [{data_stream.dataset: "*"}, {event.dataset: "*"}, {event.category: [file, web, network]}]
    use: linux_auth

  # Signing in and out
  - when:
      - {event.category: [authentication, session], event.type: end}
      - {event.action: ["*logoff", "*log?off", "*logout", "*logged?out", "*logged?off", "*log?out", "*signout", "*sign?out"]}
    activity: logoff
  - when:
      - {event.category: [authentication, session], event.outcome: *failed}
      - {event.category: [authentication, session], event.type: denied}
      - {event.category: authentication, event.action: ["*fail*", "*denied*", "*blocked"]}
    activity: logon_failed
  - when:
      - {event.category: authentication}
      - {event.category: session, event.type: start}
      - {event.action: *signing_in}
    unless:
      - {event.category: iam, event.type: [change, creation, deletion]}
      - {event.action: ["*password?change*", "*password?reset*", "*change?password", "*reset?password", "*locked*", "*lockout*", "*timeout*", "*expire*"]}
    activity: logon

  # Mail
  - {when: {email.direction: [inbound, incoming]}, skip: mail received}
  - when: {event.category: email, event.action: [view, viewed, read, open, opened]}
    activity: email_read
  - when: {event.category: email, event.action: ["receive*"]}
    skip: mail received
  - when: [{event.category: email}, {email.to.address: "*"}, {email.cc.address: "*"}, {email.bcc.address: "*"}]
    activity: email_sent

  # Files
  - {when: {event.category: file, event.type: deletion}, activity: file_delete}
  - when:
      - {event.category: file, file.Ext.device.bus_type: &removable [usb, sd, mmc]}
      - {event.category: file, file.device: &usb ["*usb*", "*removable*"]}
      - {event.category: file, volume.removable: true}
      - {event.category: file, volume.bus_type: *removable}
      - {event.category: file, event.action: *usb}
    unless:
      - {event.action: [open, read, "*from?usb*", "*from?removable*"]}
      - {event.type: access}
      - {event.action: ["*connect*", "*mount*", "*plug*", "*insert*", "*eject*"]}
    activity: file_to_device
    by_host: true
  - {when: {event.category: file, event.action: ["*to?usb*", "*to?removable*"]}, activity: file_to_device}

  # Removable devices
  - {when: {volume.removable: false}, unless: [{volume.bus_type: *removable}, {event.category: file}], skip: not a removable device}
  - when:
      - {event.action: ["*usb*disconnect*", "*usb*remove", "*usb*removed", "*usb*unmount*", "*device?disconnect*", "device?removed"]}
      - {event.action: ["*usb*unplug*", "*usb*eject*", "*usb*detach*", "*device?unmount*", "removable*disconnect*", "removable*remove", "removable*removed", "removable*unmount*", "removable*eject*"]}
      - {volume.removable: true, event.action: ["*unmount*", "*eject*"]}
      - {event.category: &hardware [host, device, driver, volume_device, usb], event.action: [disconnect, disconnected, unmount, unmounted, eject, detach]}
      - {event.category: [device, volume_device, usb], event.type: end}
    unless: &no_device [{event.category: network}, {file.path: "*"}, {file.name: "*"}]
    activity: device_disconnect
    by_host: true
  - when:
      - {event.action: ["usb", "*usb*connect*", "*usb*insert*", "*usb*mount*", "*usb*attach*", "*usb*plug*", "*device?connect*", "*device?mount*", "removable*"]}
      - {volume.removable: true, event.action: "*mount*"}
      - {event.category: *hardware, event.action: [connect, connected, mount, mounted, insert, attach]}
      - {event.category: [device, volume_device, usb], event.type: [start, connection]}
    unless: *no_device
    activity: device_connect
    by_host: true

  - {when: {event.category: file, event.action: ["*delete", "*deleted", deletion]}, activity: file_delete}
  - {when: {event.category: file, event.action: "*download*"}, activity: cloud_download}
  - {when: {event.category: file, event.action: "*upload*"}, activity: cloud_upload}
  - when:
      - {event.category: file, event.type: [creation, change]}
      - {event.category: file, event.action: [creation, create, created, write, modification, modified, rename, copy]}
    activity: file_write
  - {when: {event.category: file}, activity: file_access}

  - {when: {event.category: iam, event.type: [change, creation, deletion]}, activity: account_change}
  - when: [{event.category: web}, {url.domain: "*"}, {url.full: "*"}, {url.original: "*://*"}]
    unless: {event.category: [process, malware, threat, vulnerability, configuration]}
    activity: web

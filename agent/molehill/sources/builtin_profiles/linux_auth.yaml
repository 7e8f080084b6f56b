title: Linux auth and sudo
datasets: [system.auth]
account: user.name
host: [host.hostname, host.name]

activities:
  logon: &logon
    target: process.name
    detail: source.geo.country_iso_code
  logon_failed: *logon
  privilege_use:
    target: [user.effective.name, system.auth.sudo.user]

rules:
  - {when: {event.action: [ssh_login, logon, login], event.outcome: failure}, activity: logon_failed}
  - {when: {event.action: [ssh_login, logon, login]}, activity: logon}
  - {when: {process.name: [useradd, usermod, userdel, groupadd, groupmod, groupdel]}, skip: "names the account that changed, not who changed it"}
  - {when: {process.name: ["cron*", systemd, "(systemd)", runuser]}, skip: a session that the machine opened}
  # Each sudo command has a line of its own, and then a session.
  - when: {process.name: sudo, event.action: [logged-on, logged-off]}
    skip: &detail a detail of a connection or command
  - when: [{process.name: [sudo, su], user.effective.name: "*"}, {system.auth.sudo.user: "*"}]
    unless: {event.action: logged-off}
    activity: privilege_use
  - {when: {event.action: logged-off}, unless: {process.name: su}, activity: logoff}
  - when: {process.name: ["sshd*", sudo, su]}
    unless: {event.category: authentication, event.type: start}
    skip: *detail
  - {when: {event.category: authentication, event.outcome: failure}, activity: logon_failed}
  - {when: [{event.action: logged-on}, {event.category: authentication, event.type: start}], activity: logon}

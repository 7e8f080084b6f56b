title: Slack audit log
datasets: [slack.audit]
# slack.audit.entity is what was acted on, even where it is a user.
account: user.email
target: [file.name, slack.audit.entity.name]

activities:
  logon: &logon
    target: =Slack
    detail: source.geo.country_iso_code
  logon_failed: *logon
  logoff: *logon
  account_change:
    target: [slack.audit.entity.email, slack.audit.entity.name]

rules:
  - {when: {event.action: user_login}, activity: logon}
  - {when: {event.action: user_login_failed}, activity: logon_failed}
  - {when: {event.action: user_logout}, activity: logoff}
  - {when: {event.action: file_downloaded}, activity: cloud_download}
  - {when: {event.action: file_uploaded}, activity: cloud_upload}
  - {when: {event.action: file_shared}, activity: file_share}
  - {when: {event.action: file_public_link_created}, activity: file_share_outside}
  - {when: {event.action: [user_created, user_deactivated, user_reactivated, "role_change_to_*"]}, activity: account_change}
  - {when: {event.action: anomaly}, skip: "the vendor's own alert, not an act"}

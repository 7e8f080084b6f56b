title: Google Workspace sign-ins and account settings
datasets: [google_workspace.login, google_workspace.user_accounts]
account: [source.user.email, user.email, user.domain\user.name, user.name]

activities:
  logon: &logon
    target: =Google Workspace
    detail: source.geo.country_iso_code
  logon_failed: *logon

rules:
  - {when: {event.action: login_success}, activity: logon}
  - {when: {event.action: login_failure}, activity: logon_failed}
  - {when: {event.action: logout}, activity: logoff}
  - when: {event.action: email_forwarding_out_of_domain}
    activity: email_rule
    target: google_workspace.login.email_forwarding_destination_address + google_workspace.user_accounts.email_forwarding_destination_address | addresses
  - {when: {event.action: [login_challenge, login_verification]}, skip: a step of a sign-in}
  - {when: {event.action: ["account_disabled_*", "suspicious_*", gov_attack_warning]}, skip: "the vendor's own alert, not an act"}

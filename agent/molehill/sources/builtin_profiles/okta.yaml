title: Okta
datasets: [okta.system]
# user.name is absent, the local part or the whole address, depending on the integration's version.
account: [okta.actor.alternate_id, user.email, user.name]

activities:
  logon: &logon
    target: =Okta
    detail: [source.geo.country_iso_code, client.geo.country_iso_code]
  logon_failed: *logon

rules:
  - {when: {okta.actor.type: "*"}, unless: {okta.actor.type: User}, skip: done by Okta or an application}
  - when: {event.action: [user.session.start, "user.authentication.auth_via_*"], event.outcome: failure}
    activity: logon_failed
  - {when: {event.outcome: failure}, skip: the act failed}
  - {when: {event.action: user.session.start}, activity: logon}
  - {when: {event.action: user.session.end}, activity: logoff}
  - {when: {event.action: ["policy.evaluate_sign_on", "user.authentication.*"]}, skip: a step of a sign-in}
  - {when: {event.action: user.session.access_admin_app}, activity: privilege_use, target: =Okta admin console}
  - {when: {event.action: user.session.impersonation.initiate}, activity: privilege_use, target: &affected [user.target.email, user.target.full_name]}
  - {when: {event.action: [system.log_stream.lifecycle.deactivate, system.log_stream.lifecycle.delete]}, activity: audit_clear}
  - when:
      event.action:
        - user.lifecycle.*
        - user.account.privilege.*
        - group.lifecycle.*
        - group.privilege.*
        - group.user_membership.*
        - policy.lifecycle.*
        - policy.rule.*
        - user.mfa.factor.reset_all
        - system.api_token.create
    activity: account_change
    target: *affected

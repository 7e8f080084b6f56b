title: Microsoft Entra ID sign-ins
datasets: [azure.signinlogs]
# user.id is a GUID.
account: [azure.signinlogs.properties.user_principal_name, user.email, user.domain\user.name, user.name]
host: azure.signinlogs.properties.device_detail.display_name
target: azure.signinlogs.properties.app_display_name
detail: [source.geo.country_iso_code, geo.country_iso_code]

rules:
  - {when: {azure.signinlogs.category: ["ServicePrincipal*", "ManagedIdentity*"]}, skip: done by an application}
  # "Stay signed in?", a silent attempt, a device check and a password reset all end as failures.
  - when:
      - {azure.signinlogs.properties.status.error_code: &prompts [50140, 50058, 50097, 50125]}
      - {azure.signinlogs.result_type: *prompts}
    skip: a prompt within a sign-in, not a failure
  - when: [{azure.signinlogs.properties.is_interactive: false}, {azure.signinlogs.category: "NonInteractive*"}]
    skip: a token renewed in the background
  - {when: {event.outcome: failure}, activity: logon_failed}
  - {activity: logon}

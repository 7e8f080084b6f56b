title: Palo Alto PAN-OS
datasets: [panw.panos]
account: [source.user.domain\source.user.name, source.user.name, user.domain\user.name, user.name]

activities:
  logon: &vpn
    host: host.name
    target: =GlobalProtect
    detail: source.geo.country_iso_code
  logon_failed: *vpn
  logoff: *vpn
  web:
    target: [url.domain | site, url.original | site, destination.domain | site]
    detail: panw.panos.url.category | all

rules:
  - {when: {event.code: [gateway-auth, portal-auth], event.outcome: failure}, activity: logon_failed}
  - {when: {event.code: gateway-auth}, activity: logon}
  - {when: {event.code: gateway-logout}, activity: logoff}
  - {when: {panw.panos.type: USERID}, skip: "the firewall learning of a sign-in elsewhere"}
  # URL logs have event.kind alert, though they are ordinary browsing.
  - {when: [{event.action: url_filtering}, {panw.panos.sub_type: url}], activity: web}
  - {when: [{event.action: data_match}, {panw.panos.sub_type: data}], activity: dlp_match, target: panw.panos.threat.name}
  # The outcome is success even where the flow was denied.
  - {when: [{event.type: denied}, {panw.panos.action: [deny, "drop*", "reset*"]}], skip: the firewall stopped it}
  - {when: {event.action: flow_started}, skip: "the start of a flow, which is counted at its end"}
  - {when: {event.action: flow_terminated, network.direction: [inbound, internal]}, skip: not a flow to the outside}
  - {when: {event.action: flow_terminated, network.application: [dns, ntp, ping, icmp]}, skip: a flow that the machine makes by itself}
  - {when: {event.action: flow_terminated}, activity: web, bytes: source.bytes}

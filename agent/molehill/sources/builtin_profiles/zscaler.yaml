title: Zscaler Internet Access
datasets: [zscaler_zia.web, zscaler.zia]
empty: [None, NA, <username>]
# source.user.name is the device's owner, not the login. In the old Filebeat module host.name is the site.
account: [user.email, user.domain\user.name, user.name]
host: zscaler_zia.web.device.hostname

rules:
  - when: [{zscaler_zia.web.dlp.engine: "*"}, {zscaler_zia.web.dpl.engine: "*"}]
    activity: dlp_match
    target: [zscaler_zia.web.dlp.rule.name, zscaler_zia.web.dlp.engine, zscaler_zia.web.dpl.engine]
  - activity: web
    target: [url.domain | site, url.original | site]
    detail: [zscaler_zia.web.url.category.sub, rsa.misc.category]
    bytes: [http.request.bytes, source.bytes]

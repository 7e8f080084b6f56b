title: Squid
datasets: [squid.log]

rules:
  # Squid logs only the size of the download, which the old Filebeat module puts in source.bytes.
  - activity: web
    account: [source.user.name, user.name]
    target: [url.domain | site, url.original | site]
    detail: rule.category | all  # Squid has no categories, but a filter beside it may add one

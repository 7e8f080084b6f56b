# Copy this and set the addresses. docs/configuration.md lists every key.
# A relative path starts at the folder of this file.

elasticsearch:
  url: https://es.example.com:9200
  api_key_file: api-key  # `molehill setup --dry-run` prints the request that creates the key
  # ca_certs: ca.pem  # for a private CA

kibana:
  # url: https://kibana.example.com:5601  # `molehill setup` then installs the rules, and alerts link to their events
  space: molehill
  # users: {"1234567890": ann.lee}  # Kibana usernames that are not account names, as with Elastic Cloud sign-in

indices: ["logs-*"]

# History, bundles and the outbox. The systemd unit and the image both provide /var/lib/molehill.
data_dir: /var/lib/molehill/data

# With true, alerts are only listed by `molehill status`.
shadow: false

# The false alerts that your analysts can take. Training turns this into thresholds.
budget:
  false_alerts_per_week: 0.5
  per: 1000_people  # or company

people:
  time_zone: UTC  # of those who have none in the directory
  # domains: [CORP, corp.example]
  # ignore: ["svc-*"]  # more accounts that are not people
  # directory: {path: staff.csv}

files:
  # sensitive_paths: ["*/payroll/*"]

# See docs/privacy.md. Choose pseudonyms before the first run, and keep a copy of their key.
privacy:
  # pseudonyms: true
  # key_file: pseudonym-key  # as from `openssl rand -hex 32`
  # protected: [union.example, ethics@corp.example]  # never scored, stored or shown

# Health and Prometheus metrics. They ask for no credentials.
monitoring:
  address: 127.0.0.1
  port: 9478

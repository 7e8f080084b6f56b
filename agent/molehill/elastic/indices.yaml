# The fields of the indices that Molehill owns: each is a type, or a whole mapping.
# A field that is not listed is stored but cannot be searched.

every_index:
  "@timestamp": date
  ecs.version: keyword
  event.kind: keyword
  event.module: keyword
  event.dataset: keyword
  event.id: keyword
  molehill.format: short
  molehill.bundle: keyword
  molehill.truncated: keyword

molehill-alerts: &alert
  message: match_only_text
  event.category: keyword
  event.type: keyword
  event.risk_score: float
  event.severity: long
  event.reason: {type: keyword, ignore_above: 8191}
  event.start: date
  event.end: date
  event.ingested: date
  event.timezone: keyword
  user.name: keyword
  user.domain: keyword
  related.user: keyword
  related.hosts: keyword
  rule.name: keyword
  threat.framework: keyword
  threat.technique.id: keyword
  molehill.person: keyword
  molehill.case: keyword
  molehill.kind: keyword
  molehill.sequence: short
  molehill.pattern: keyword
  event.url: {type: keyword, index: false, doc_values: false}
  molehill.test: boolean
  molehill.weights.kind: keyword
  molehill.weights.factor: float
  molehill.weights.text: keyword
  molehill.reasons.signal: keyword
  molehill.reasons.text: keyword
  molehill.reasons.share: float
  molehill.reasons.seen: float
  molehill.reasons.days: integer
  molehill.reasons.usual: float
  molehill.reasons.peers: float
  molehill.reasons.examples: keyword
  molehill.reasons.hosts: keyword
  molehill.new.kind: keyword
  molehill.new.count: integer
  molehill.new.names: keyword
  molehill.blind.absent: keyword
  molehill.blind.quiet: keyword
  molehill.other_hands.person: keyword
  molehill.other_hands.name: keyword
  molehill.other_hands.host: keyword
  molehill.other_hands.hour: date
  molehill.query: {type: keyword, index: false, doc_values: false}
  molehill.full_reason: match_only_text
  molehill.config: keyword

molehill-risk-*: &risk
  # It repeats _id, and a second dictionary of unique terms would slow the largest index.
  event.id: {type: keyword, index: false, doc_values: false}
  event.risk_score: float
  user.name: keyword
  user.domain: keyword
  molehill.person: keyword
  molehill.state: keyword
  molehill.status: keyword
  molehill.signal: keyword

molehill-people:
  <<: *risk
  molehill.days_of_history: integer
  molehill.maturity: keyword

# Heartbeats; notices, which have the shape of an alert; and a record of each alert that was held.
molehill-health:
  <<: *alert
  event.outcome: keyword
  molehill.lag_hours: float
  molehill.events_read: long
  molehill.events_skipped: long
  molehill.events_too_late: long
  molehill.people_scored: long
  molehill.alerts_raised: long
  molehill.outbox: long
  molehill.held: long
  molehill.quiet_sources: keyword
  molehill.live_from: date
  molehill.scored_since: date
  molehill.scored_until: date

# What people decided. `user.name` is who did; the particulars, in `molehill.detail`, are stored only.
molehill-audit:
  event.action: keyword
  event.reason: {type: keyword, ignore_above: 8191}
  event.ingested: date
  user.name: keyword
  molehill.subjects: keyword
  molehill.full_reason: match_only_text

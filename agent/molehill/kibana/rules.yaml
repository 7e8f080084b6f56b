# Elastic Security's detection rules, in the form that its API takes. All three work on the free Basic licence.
# No text here is a template, so nothing from a log is ever read as Markdown.

every_rule:
  author: [Molehill]
  license: Apache-2.0
  version: 1
  enabled: true
  # A document is dated at the hour that it is about, which after an outage is long past.
  timestamp_override: event.ingested

rules:
  alerts:
    rule_id: 6d0c1f0e-5b1a-4c57-9d0e-3f6a1c7b2e01
    name: "Molehill: unusual conduct"
    description: An account has done far more than it usually does, at once or over days, in a way that could do harm.
    tags: [Molehill, "Use Case: Insider Threat", "Resources: Investigation Guide"]
    type: query
    language: kuery
    index: [molehill-alerts]
    query: 'event.kind: "alert"'
    # Kibana derives an alert's id from the rule and the document's id and version, which never change. So the
    # long look-back repeats nothing, and Kibana may be down for a week without losing an alert.
    interval: 1m
    from: now-168h
    max_signals: 1000
    rule_name_override: message
    severity: medium
    severity_mapping:
      - {field: event.severity, operator: equals, value: "21", severity: low}
      - {field: event.severity, operator: equals, value: "47", severity: medium}
      - {field: event.severity, operator: equals, value: "73", severity: high}
      - {field: event.severity, operator: equals, value: "99", severity: critical}
    risk_score: 47
    risk_score_mapping:
      - {field: event.risk_score, operator: equals, value: ""}
    investigation_fields:
      field_names: [user.name, event.reason, molehill.full_reason, event.url, molehill.query, event.start, event.end,
                    event.timezone, related.user, related.hosts, threat.technique.id, event.id]
    false_positives:
      - A new role, project or deadline, a migration, or a move to a new machine.
      - Travel or on-call work, which moves a person's hours and countries.
      - A script or backup that runs under a person's account.
    note: |
      ## Triage and analysis

      This alert says what an **account** did, compared with its own past. It does not say who was at the keyboard, or
      why. Many alerts have an ordinary explanation. Tell nobody who does not need to know.

      ### Investigate

      1. **Read `event.reason`.** Each reason gives what was seen, what is usual for the person and what their peers do,
         in the person's local time, the weightiest first. `molehill.weights` names anything else that changed the
         score, such as a watchlist or a leaving date. If the text was cut, `molehill.full_reason` has all of it.
      2. **Look at the events.** `event.url` opens them in Discover. If `molehill.truncated` names it, the link was
         shortened and may find more or fewer events, or open the person's dashboard. `molehill.query` is always the
         exact query: paste it into Discover, with the language set to Lucene. What was touched, how sensitive is it,
         and did it leave the company? With pseudonyms on, `molehill unmask` is the only way to the name and the query.
      3. **Ask whose hands it was in.** A second name in `related.user` used the same machine (`related.hosts`) just
         before. That, failed logons or a new country point to a misused account, whose owner may be the victim.
      4. **See the course of it.** `molehill explain ID --page case.html`, with this alert's `event.id`, gives the case
         page with its timeline, and `molehill explain PERSON --at TIME` explains any other hour. The dashboard
         *Molehill: one person* shows risk and earlier alerts.
      5. **Look for a common cause.** If several people rose together on *Molehill: queue*, or a source has just come
         or gone on *Molehill: health and coverage*, suspect the data or a change in the company.
      6. **Look for an ordinary cause:** a ticket, a new role, a deadline, travel, on-call work or a new machine.

      ### Give a verdict

      Close the alert with a reason (Kibana 9.2 and later), or tag it and then close it, or run
      `molehill verdict ID false-positive --reason WHY`, with `benign-positive` or `true-positive` as fits.
      Close alerts one at a time: a closure in bulk, as a duplicate, or of an alert about yourself teaches nothing.
      Under single sign-on, a false positive counts only once `kibana.users` names you.

      | it was | closing reason | tag |
      |---|---|---|
      | Wrong, or nothing unusual | `false_positive` | False Positive |
      | Real, but allowed | `benign_positive` | Benign Positive |
      | Real, and not allowed | `true_positive` | True Positive |

      ### Respond

      - Keep the evidence first, since logs expire: `molehill explain ID --export DIR`.
      - If the account may be in other hands, end its sessions and reset its credentials.
      - Otherwise follow your insider procedure, with HR and legal advice, before anybody approaches the person.
        A score alone is no ground for action against anybody.

      An alert named *Molehill test* comes from `molehill check --end-to-end` and is about nobody. Its link and
      its query should open without an error, and find nothing. Close it.

  # Query and threshold rules fire only on documents that exist, and a stack rule's alerts never reach the Alerts
  # page. STATS without BY gives one row even when nothing matches.
  heartbeat:
    rule_id: 6d0c1f0e-5b1a-4c57-9d0e-3f6a1c7b2e02
    name: "Molehill: no heartbeat"
    description: Molehill has not finished an hourly run for three hours, so nobody is being watched.
    tags: [Molehill, Molehill health]
    type: esql
    language: esql
    query: |-
      FROM molehill-health
      | WHERE event.dataset == "molehill.heartbeat" AND event.outcome == "success"
      | STATS heartbeats = COUNT(*)
      | WHERE heartbeats == 0
    # It fires at each of its runs until the agent is back, and Basic cannot suppress repeats.
    interval: 3h
    from: now-190m
    severity: high
    risk_score: 73
    note: |
      ## Triage and analysis

      The agent is stopped, cannot reach the cluster, or fails in every run. This alert repeats every three hours
      until a run succeeds, and also comes between `molehill setup` and the first run.

      1. Open the dashboard *Molehill: health and coverage*. The heartbeat of a failed run holds its error.
      2. If there is none, look at the service and its log, and run `molehill status` and `molehill check` there.
      3. Once mended, the agent catches up on the hours that it missed and raises their alerts.

  notices:
    rule_id: 6d0c1f0e-5b1a-4c57-9d0e-3f6a1c7b2e03
    name: "Molehill: notice"
    description: Molehill is running but needs attention, as when a source has gone quiet or alerts are being held.
    tags: [Molehill, Molehill health]
    type: query
    language: kuery
    index: [molehill-health]
    query: 'event.kind: "alert" and event.dataset: "molehill.notice"'
    interval: 5m
    from: now-168h
    severity: medium
    risk_score: 47
    investigation_fields:
      field_names: [event.reason, molehill.full_reason]
    note: |
      ## Triage and analysis

      `event.reason` says what is wrong. A notice is about Molehill or its data, and comes once.

      - **A source has gone quiet.** Molehill is blind to it. Check its shipper, and whether somebody switched it off.
      - **The daily ceiling was passed.** Further alerts are held. Look for a common cause on *Molehill: queue*, which
        shows them. `molehill held` lists those that still wait, and `molehill release` sends them.

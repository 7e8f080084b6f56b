# Kibana's saved objects. Each id here gets the prefix `molehill-`. Queries are KQL.

views:
  events: {name: Source events}  # over `indices` in the config; the link in each alert names this id
  alerts: {name: Molehill alerts, index: molehill-alerts, links: {event.url: Open the events or the person}}
  risk: {name: Molehill risk, index: molehill-risk-*}
  people: {name: Molehill people, index: molehill-people, timeless: true}  # the present, whatever the time range
  health: {name: Molehill health, index: molehill-health}

# What searches and charts draw on.
rows:
  - &alerts {view: alerts, query: "not molehill.test: true"}
  - &heartbeats {view: health, query: 'event.dataset: "molehill.heartbeat"'}
  - &raised {view: people, query: 'not molehill.state: "normal"'}

searches:
  ranked-alerts:
    <<: *alerts
    title: Alerts, highest risk first
    columns: [event.risk_score, user.name, event.reason, event.url]
    sort: event.risk_score
  ranked-people:
    <<: *raised
    title: People on watch or in a case, highest risk first
    columns: [event.risk_score, user.name, molehill.state, molehill.signal, molehill.maturity]
    sort: event.risk_score
  held:
    title: Alerts that were held at the daily ceiling
    view: health
    query: 'event.dataset: "molehill.held"'
    columns: [event.risk_score, user.name, event.reason]
    sort: event.risk_score
  standing:
    title: Present state
    view: people
    columns: [user.name, event.risk_score, molehill.state, molehill.signal, molehill.days_of_history]
    sort: event.risk_score
  heartbeats:
    <<: *heartbeats
    title: Heartbeats
    columns: [event.outcome, message, molehill.quiet_sources]
    sort: "@timestamp"
  notices:
    title: Notices
    view: health
    query: 'event.dataset: "molehill.notice"'
    columns: [molehill.kind, event.reason]
    sort: "@timestamp"

# A dashboard is rows of panels, which share the row's width equally. A panel is a `text`, a saved `search` or a chart:
#   chart   metric, table, line, bar_stacked or bar_horizontal
#   by      what rows are grouped by: @timestamp, or a field, of which the ten first values are shown
#   show    label: count, or label: OPERATION FIELD. The first one ranks the values.
dashboards:
  queue:
    title: queue
    description: Who to look at first.
    since: now-30d
    rows:
      - height: 4
        panels:
          - text: >-
              Work from the top, and close each alert with a verdict under Security, Alerts. A score says how unusual
              an account's conduct is, never what a person intended.
              [One person](#/view/molehill-person) · [Health and coverage](#/view/molehill-health-and-coverage)
      - height: 8
        panels:
          - {<<: *alerts, title: Alerts, chart: metric, show: {Alerts: count}}
          - {<<: *raised, title: People by state, chart: bar_horizontal, by: [molehill.state], show: {People: count}}
          - {<<: *alerts, title: Alerts over time, chart: bar_stacked, by: ["@timestamp"], show: {Alerts: count}}
      - {height: 18, panels: [search: ranked-alerts]}
      - height: 14
        panels:
          - search: ranked-people
          - <<: *alerts
            title: Signals behind the alerts
            chart: bar_horizontal
            by: [molehill.reasons.signal]
            show: {Alerts: count}
      - {height: 10, panels: [search: held]}

  person:
    title: one person
    description: One person's risk, signals and alerts.
    since: now-30d
    choose: {title: Person, view: risk, field: molehill.person}
    rows:
      - height: 4
        panels:
          - text: >-
              Choose a person above; until then this shows everybody. `molehill explain PERSON --at TIME` explains any
              hour. [Queue](#/view/molehill-queue)
      - {height: 6, panels: [search: standing]}
      - height: 13
        panels:
          - {title: Risk, view: risk, chart: line, by: ["@timestamp"], show: {Highest risk: max event.risk_score}}
          - title: Leading signals
            view: risk
            chart: table
            by: [molehill.signal]
            show: {Highest risk: max event.risk_score, Active hours: count}
      - {height: 14, panels: [search: ranked-alerts]}
      - height: 12
        panels:
          - <<: *alerts
            title: Signals in the alerts
            chart: table
            by: [molehill.reasons.signal]
            show: {Alerts: count}
          - {<<: *alerts, title: Accounts in the alerts, chart: table, by: [related.user], show: {Alerts: count}}

  health-and-coverage:
    title: health and coverage
    description: Whether the agent runs, what it reads, and whom it can judge.
    since: now-7d
    rows:
      - height: 10
        panels:
          - {<<: *heartbeats, title: Runs, chart: bar_stacked, by: ["@timestamp", event.outcome], show: {Runs: count}}
          - <<: *heartbeats
            title: Lag and backlog
            chart: line
            by: ["@timestamp"]
            show: {Hours behind: max molehill.lag_hours, Unsent: max molehill.outbox, Held: max molehill.held}
      - height: 10
        panels:
          - <<: *heartbeats
            title: Events
            chart: line
            by: ["@timestamp"]
            show:
              Read: sum molehill.events_read
              Skipped: sum molehill.events_skipped
              Too late: sum molehill.events_too_late
          - title: People scored
            view: risk
            chart: line
            by: ["@timestamp"]
            show: {People: unique_count molehill.person}
      - height: 10
        panels:
          - title: People by length of history
            view: people
            chart: bar_horizontal
            by: [molehill.maturity]
            show: {People: count}
          - {<<: *heartbeats, title: Quiet sources, chart: table, by: [molehill.quiet_sources], show: {Runs: count}}
      - {height: 10, panels: [search: notices]}
      - {height: 14, panels: [search: heartbeats]}

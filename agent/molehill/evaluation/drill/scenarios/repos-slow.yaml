title: Clones a few of other teams' repositories, for a month
source: The Ubiquiti case (2020), with a fraction of its 155 repositories spread over twice its two weeks.
attack: [T1213.003, T1030]
days: 20
who: repo_clone
needs: [repo_clone]
scenes:
  - sittings: 0.6
    acts:
      - {do: repo_clone, count: 4, usual: 2, target: others}

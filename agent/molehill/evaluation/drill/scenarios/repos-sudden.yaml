title: Clones every repository in reach, at night
source: The Ubiquiti case (2020), in which a developer cloned about 155 repositories through a VPN.
attack: [T1213.003]
days: 2
who: repo_clone
needs: [repo_clone]
scenes:
  - when: night
    acts:
      - {do: repo_clone, count: 40, usual: 10, target: others}

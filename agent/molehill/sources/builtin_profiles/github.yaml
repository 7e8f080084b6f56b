title: GitHub audit log
datasets: [github.audit]
# This is the GitHub handle: an alias leads from it to the person.
account: user.name
target: [github.repo, github.repository]

rules:
  - {when: {user.name: ["*[bot]", deploy_key]}, skip: done by an application}
  - {when: {event.action: [git.clone, repo.download_zip]}, activity: repo_clone}
  - {when: {event.action: repo.destroy}, activity: repo_delete}
  - {when: [{event.action: repo.access, github.visibility: public}, {event.action: repo.transfer_outgoing}], activity: file_share_outside}
  - {when: {event.action: protected_branch.policy_override}, activity: privilege_use}
  - {when: {event.action: audit_log_streaming.destroy}, activity: audit_clear}
  - when: {event.action: ["*.add_member", "*.remove_member", "*.update_member", org.invite_member, org.add_outside_collaborator]}
    activity: account_change
    target: [user.target.name, github.team, github.repo]

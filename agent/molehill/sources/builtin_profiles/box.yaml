title: Box
datasets: [box_events.events]
# host.name is the collector, and user.effective.name a display name.
account: [box.created_by.login, user.email, user.effective.email]
target: [file.name, box.source.item_name]
bytes: file.size

activities:
  logon: &logon
    target: =Box
    detail: [source.geo.country_iso_code, client.geo.country_iso_code]
  logon_failed: *logon

rules:
  - {when: {event.action: "SHIELD_*"}, skip: "the vendor's own alert, not an act"}
  - {when: {event.action: LOGIN}, activity: logon}
  - {when: {event.action: FAILED_LOGIN}, activity: logon_failed}
  - {when: {event.action: [DOWNLOAD, ITEM_DOWNLOAD]}, activity: cloud_download}
  - {when: {event.action: [UPLOAD, ITEM_UPLOAD]}, activity: cloud_upload}
  - {when: {event.action: [PREVIEW, ITEM_PREVIEW, ITEM_OPEN]}, activity: file_access}
  - {when: {event.action: [EDIT, COPY, MOVE, RENAME, ITEM_CREATE, ITEM_MODIFY, ITEM_COPY, ITEM_MOVE, ITEM_RENAME]}, activity: file_write}
  - {when: {event.action: [DELETE, ITEM_TRASH]}, activity: file_delete}
  # The event does not say whether the link or the collaborator is outside.
  - {when: {event.action: [SHARE, ITEM_SHARED, ITEM_SHARED_CREATE, COLLABORATION_INVITE, COLLAB_INVITE_COLLABORATOR]}, activity: file_share}
  - {when: {event.action: CONTENT_WORKFLOW_UPLOAD_POLICY_VIOLATION}, activity: dlp_match, target: [rule.name, =Box upload policy]}
  - {when: {event.action: [NEW_USER, DELETE_USER, EDIT_USER, CHANGE_ADMIN_ROLE]}, activity: account_change, target: box.source.login}

title: Google Drive
datasets: [google_workspace.drive]
# file.owner is not the actor.
account: [source.user.email, user.email, user.domain\user.name, user.name]
target: file.name

rules:
  - {when: {google_workspace.drive.primary_event: false}, skip: a side effect of another act}
  - {when: {event.action: download}, activity: cloud_download}
  - {when: {event.action: upload}, activity: cloud_upload}
  - {when: {event.action: print}, activity: print}
  - {when: {event.action: [view, preview]}, activity: file_access}
  - {when: {event.action: [create, edit, rename, move, copy]}, activity: file_write}
  - {when: {event.action: [trash, delete]}, activity: file_delete}
  - when: {event.action: &sharing [change_user_access, change_document_visibility, change_document_access_scope], google_workspace.drive.new_value: [none, private]}
    skip: takes access away
  - when:
      - {event.action: *sharing, google_workspace.drive.visibility_change: external}
      - {event.action: change_document_visibility, google_workspace.drive.new_value: [people_with_link, public_on_the_web]}
    activity: file_share_outside
  - {when: {event.action: *sharing}, activity: file_share}

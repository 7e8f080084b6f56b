title: Microsoft 365 audit log
datasets: [o365.audit]
# On mailbox events user.email is the owner, not the actor. host.name is the tenant.
account: [user.id, o365.audit.UserId, user.email, user.domain\user.name, user.name]

activities:
  logon: &logon
    target: =Microsoft 365
    detail: source.geo.country_iso_code
  logon_failed: *logon
  file_access: &file
    target: [o365.audit.ObjectId, file.directory / file.name, file.name]
    detail: o365.audit.SensitivityLabelId
    bytes: [o365.audit.FileSizeBytes, file.size]
  file_write: *file
  file_delete: *file
  file_to_device: *file
  cloud_download: *file
  cloud_upload: *file
  file_share: *file
  file_share_outside: *file
  print: *file

rules:
  - when: [{o365.audit.ErrorNumber: [50140, 50058, 50097, 50125]}, {o365.audit.LogonError: KmsiInterrupt}]
    skip: a prompt within a sign-in, not a failure
  # The outcome of a failed sign-in can be success: it says that the request was processed.
  - {when: [{event.action: UserLoginFailed}, {event.action: UserLoggedIn, event.outcome: failure}], activity: logon_failed}
  - when: {event.action: UserLoggedIn, o365.audit.LogonError: "*"}
    unless: {o365.audit.LogonError: None}
    skip: a sign-in that was not completed
  - {when: {event.action: UserLoggedIn}, activity: logon}

  # Here failure means that the rule blocked the act, and the account is often DlpAgent.
  - when: {event.action: DlpRuleMatch}
    activity: dlp_match
    account: [source.user.email, user.id | address, user.email, file.owner | address]
    target: rule.name
  - when: {user.id: ['NT AUTHORITY\*', S-1-5-18, app@sharepoint, 'SHAREPOINT\system', Application, Certificate, "ServicePrincipal_*"]}
    skip: done by Microsoft 365 or an application
  - {when: {event.outcome: failure}, skip: the act failed}

  - {when: {event.action: [FileDownloaded, FileSyncDownloadedFull]}, activity: cloud_download}
  - {when: {event.action: [FileUploaded, FileSyncUploadedFull, FileUploadedToCloud]}, activity: cloud_upload}
  - {when: {event.action: [FileAccessed, FilePreviewed]}, activity: file_access}
  - {when: {event.action: [FileModified, FileRenamed, FileMoved, FileCopied]}, activity: file_write}
  - {when: {event.action: [FileDeleted, FileRecycled, FolderDeleted, FolderRecycled]}, activity: file_delete}
  - {when: {event.action: [FileCopiedToRemovableMedia, FileCreatedOnRemovableMedia]}, activity: file_to_device}
  - {when: {event.action: FilePrinted}, activity: print}
  - when: {event.action: SharingSet, o365.audit.TargetUserOrGroupName: ["SharingLinks.*", "Limited Access System Group*"]}
    skip: a side effect of another act
  - when:
      - {event.action: [AnonymousLinkCreated, SharingInvitationCreated]}
      - {event.action: &sharing [SharingSet, AddedToSecureLink, AddedToSharingLink], o365.audit.TargetUserOrGroupType: [Guest, Partner]}
    activity: file_share_outside
  - {when: [{event.action: *sharing}, {event.action: CompanyLinkCreated}], activity: file_share}

  - {when: {event.action: MailItemsAccessed}, activity: email_read, target: [o365.audit.MailboxOwnerUPN, user.email]}
  - {when: {event.action: [Send, SendAs, SendOnBehalf]}, activity: email_sent, detail: user.id | domain, target: email.to.address | addresses}
  - when:
      - {event.action: &mail_rules [New-InboxRule, Set-InboxRule], o365.audit.Parameters.ForwardTo: "*"}
      - {event.action: *mail_rules, o365.audit.Parameters.ForwardAsAttachmentTo: "*"}
      - {event.action: *mail_rules, o365.audit.Parameters.RedirectTo: "*"}
      - {event.action: Set-Mailbox, o365.audit.Parameters.ForwardingSmtpAddress: "*@*"}
    activity: email_rule
    target:
      - o365.audit.Parameters.ForwardTo + o365.audit.Parameters.ForwardAsAttachmentTo + o365.audit.Parameters.RedirectTo | addresses
      - o365.audit.Parameters.ForwardingSmtpAddress | addresses
  - {when: {event.action: *mail_rules}, skip: a mail rule that forwards nothing}

  - when:
      - {event.action: Set-AdminAuditLogConfig, o365.audit.Parameters.UnifiedAuditLogIngestionEnabled: false}
      - {event.action: Set-Mailbox, o365.audit.Parameters.AuditEnabled: false}
      - {event.action: Set-MailboxAuditBypassAssociation, o365.audit.Parameters.AuditBypassEnabled: true}
    activity: audit_clear
  - {when: {event.action: [Add-MailboxPermission, SiteCollectionAdminAdded]}, activity: privilege_use, target: o365.audit.ObjectId}
  - when:
      event.action:
        - "*-user-account"
        - Add user.
        - Update user.
        - Delete user.
        - Reset user password.
        - "* member to role."
        - "* member from role."
        - Add member to group.
        - Remove member from group.
        - Add app role assignment*
        - Remove app role assignment*
        - Add owner to *
        - Add service principal*
    activity: account_change
    target: [user.target.email, o365.audit.ObjectId]

# Accounts that are not people, under the reason that the tally gives. The patterns are those of `people.ignore`.
placeholder account:
  - ""
  - "-"
  - "--"
  - "[?]"
  - "[*]"
  - n/a
  - not available
  - not applicable
  - none
  - "null"
  - (null)
  - <null>
  - undefined
  - unknown
  - (unknown)
  - <unknown>
  - unknown user
  - unauthenticated
  - anonymous
  - anonymous logon
  - urn:spo:anon*
  - 00000000-0000-0000-0000-000000000000
  - s-1-0-0

machine account:
  - "*$"
  - host/*
  - nt virtual machine\*

service account:
  # Windows, which translates the name of its own domain
  - nt authority\*
  - nt-autorität\*
  - autorite nt\*
  - autoridade nt\*
  - nt instans\*
  - nt service\*
  - iis apppool\*
  - window manager\*
  - font driver host\*
  - system
  - localsystem
  - local system
  - localservice
  - local service
  - networkservice
  - network service
  - dwm-[0-9]*
  - umfd-[0-9]*
  - defaultaccount
  - defaultuser[0-9]*
  - wdagutilityaccount
  - iusr
  - krbtgt
  - krbtgt_*
  - s-1-5-[0-9]
  - s-1-5-1[0-9]
  - s-1-5-20
  - s-1-5-32-*
  - s-1-5-[89][0-9]-*
  # Microsoft 365 and Entra ID, where an application acts under its GUID
  - ????????-????-????-????-????????????
  - serviceprincipal_*
  - app@sharepoint
  - dlpagent
  - "*@support.onmicrosoft.com"
  - healthmailbox*
  - systemmailbox*
  - microsoftexchange329e71ec*
  - msol_*
  - sync_*_????????????
  # Unix
  - _*
  - daemon
  - nobody
  - sshd
  - syslog
  - messagebus
  - systemd-*
  - www-data
  - apache
  - nginx
  - postfix
  - gdm
  - lightdm
  # Mail and bots
  - mailer-daemon
  - postmaster
  - noreply
  - no-reply
  - donotreply
  - do-not-reply
  - "*[[]bot]"
  - "*@*.gserviceaccount.com"
  # The usual naming convention
  - svc[-_.]*
  - "*[-_.]svc"

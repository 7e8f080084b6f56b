title: Elastic Defend
datasets: ["endpoint.events.*"]
account: [user.domain\user.name, user.name]
sid: user.id | sid
host: [host.name, host.hostname]

activities:
  # user.name is whoever let the account in.
  logon: &session
    account: [user.effective.domain\user.effective.name, user.effective.name, user.domain\user.name, user.name]
    sid: []
    detail: source.geo.country_iso_code
  logon_failed: *session
  logoff: *session
  device_connect: &device
    target: [device.serial_number, device.product.name]
  device_disconnect: *device
  file_access: &file
    target: file.path
    bytes: file.size
  file_write: *file
  file_delete: *file
  file_to_device: *file

rules:
  - {when: {event.action: log_on, event.outcome: failure}, activity: logon_failed}
  - when: {event.action: [log_on, log_off], process.Ext.session_info.logon_type: [Network, NetworkCleartext, Batch, Service, NewCredentials]}
    skip: a network or service logon, not a person at the machine
  - {when: {event.action: log_on}, activity: logon}
  - {when: {event.action: log_off}, activity: logoff}

  # The system mounts a volume, so the person is whoever is signed in at the host.
  - when:
      - {event.action: mount, volume.removable: true}
      - {event.action: mount, volume.bus_type: &removable [Usb, Sd, Mmc]}
    activity: device_connect
    by_host: true
  - when:
      - {event.action: unmount, volume.removable: true}
      - {event.action: unmount, volume.bus_type: *removable}
    activity: device_disconnect
    by_host: true
  - {when: {event.action: [mount, unmount]}, skip: not a removable device}

  - {unless: [{event.category: file}, {data_stream.dataset: endpoint.events.file}, {event.dataset: endpoint.events.file}], skip: "a process, network or registry event"}
  - when:
      - {file.path: ['?:\Windows\*', '?:\Program Files*', '?:\ProgramData\*', '*\AppData\*', '*\System Volume Information\*']}
      # An update replaces thousands of these as root, which unlike SYSTEM is scored, since people sign in as it.
      - {file.path: ["/usr/*", "/lib/*", "/boot/*", "/snap/*", "/var/cache/*", "/home/*/.cache/*"]}
      - {file.path: ["/var/lib/apt/*", "/var/lib/dpkg/*", "/var/lib/rpm/*", "/var/lib/docker/overlay2/*", "/var/lib/containerd/*"]}
      - {file.path: ["/System/Library/*", "/Library/*", "/Applications/*", "/private/var/*", "/Users/*/Library/*"]}
    unless: {file.path: ['*\AppData\Local\Temp\*', "*/Library/CloudStorage/*"]}
    skip: a file that programs keep for themselves
  - {when: [{event.action: deletion}, {event.type: deletion}], activity: file_delete}
  - {when: [{event.action: open}, {event.type: access}], activity: file_access}
  - {when: {file.Ext.device.bus_type: *removable}, activity: file_to_device, by_host: true}
  - {activity: file_write}

title: Badge readers
# Door systems share no schema. Ship their events in these ECS fields, under a dataset with "badge" in its name.
datasets: ["*badge*"]

rules:
  - {when: [{event.outcome: failure}, {event.type: denied}, {event.action: ["*denied*", "*reject*"]}], skip: the door stayed shut}
  - {when: [{event.type: end}, {event.action: ["*exit*", "*out"]}], skip: leaving the building}
  - when: [{event.action: ["*entry*", "*enter*", "*granted*", "*in", "*swipe*"]}, {event.type: [start, allowed, access]}, {event.outcome: success}]
    activity: badge_entry
    account: [user.domain\user.name, user.name, user.email, user.id]
    target: [observer.name, labels.door, host.name]

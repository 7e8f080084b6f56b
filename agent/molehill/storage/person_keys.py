"""Translate the person keys of stored alerts and decisions after aliases have renamed, merged or split people."""

from pydantic import BaseModel

from molehill.documents import Document, ReadOnlyDocument

HOLD_ACTION, LIFT_ACTION = "hold", "lift"
RECORDED_AS = "recorded_as"  # in a decision's detail: the person key that it was recorded with, if that has changed


def get_person_key(document: ReadOnlyDocument) -> str | None:
    """Return the person key of an alert or a decision. A decision's first subject may also be a bundle or an alert."""
    molehill_fields = document["molehill"]
    key: str | None = molehill_fields.get("person") or molehill_fields.get("detail", {}).get("person")
    return key or next(iter(molehill_fields.get("subjects", ())), None)


class PersonKeyMap(BaseModel):
    """Stored documents never change, so their person keys are translated when they are read."""

    renamed: dict[str, str] = {}  # each key that is no longer in use, and its successor
    by_document: dict[str, list[str]] = {}  # by event.id: all people who now own the accounts, the successor first

    def list_keys(self, people: list[str]) -> list[str]:
        """Return the keys under which documents about `people` may be stored, current and former."""
        return sorted({*people, *(former for former, current in self.renamed.items() if current in people)})

    def list_people(self, document: ReadOnlyDocument) -> list[str]:
        """Return who `document` is about today, the successor first. There are several only after a split."""
        key = get_person_key(document)
        return self.by_document.get(document["event"]["id"]) or ([self.renamed.get(key, key)] if key else [])

    def translate(self, document: Document) -> Document:
        """Return `document` with today's person keys. After a split, only a hold or a lift is about several people."""
        if not (self.renamed or self.by_document):
            return document
        key, people, molehill_fields = get_person_key(document), self.list_people(document), dict(document["molehill"])
        if "detail" not in molehill_fields:
            return document | {"molehill": molehill_fields | {"person": people[0]}} if key else document
        detail = molehill_fields["detail"] = dict(molehill_fields["detail"])
        if "exempt" in detail:
            detail["exempt"] = [self.renamed.get(person, person) for person in detail["exempt"]]
        if key and people != [key]:
            detail |= {RECORDED_AS: key} | ({"person": people[0]} if "person" in detail else {})
            molehill_fields["subjects"] = [
                *(people if document["event"]["action"] in (HOLD_ACTION, LIFT_ACTION) else people[:1]),
                *(person for person in molehill_fields["subjects"] if person != key),
            ]
        return document | {"molehill": molehill_fields}

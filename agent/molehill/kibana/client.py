"""Client for Kibana's API. It uses the cluster's transport and, by default, its credentials."""

import re
from typing import ClassVar

import orjson
from urllib3 import encode_multipart_formdata

from molehill.config.models import ElasticsearchSettings, KibanaSettings
from molehill.elastic.client import TRANSIENT_STATUSES, ClusterError, HttpClient, Json

RULES_PATH = "/api/detection_engine/rules"

_HINTS_BY_STATUS = {
    401: "Kibana is sent kibana.api_key or else the cluster's credentials; an API key may have expired.",
    403: "`molehill setup --dry-run` prints the roles, with their privileges in Kibana.",
    **dict.fromkeys((301, 302, 303, 307, 308), "Redirects are not followed: put the final address in kibana.url."),
    **dict.fromkeys(TRANSIENT_STATUSES, "Kibana is starting, busy or unavailable."),
}


class KibanaSpace(HttpClient):
    """Client for Molehill's space in Kibana. `path` is the prefix of the space's routes."""

    section, name = "kibana", "Kibana"
    wrong_url_hint = "Check that kibana.url names Kibana, with its base path if it has one, and no sign-in page."
    headers: ClassVar = {"kbn-xsrf": "true", "elastic-api-version": "2023-10-31"}

    def __init__(self, kibana: KibanaSettings, cluster: ElasticsearchSettings) -> None:
        overrides: Json = {"url": kibana.url, "cloud_id": None, "ca_certs": kibana.ca_certs or cluster.ca_certs}
        if str(kibana.url).lower().startswith("http://"):
            overrides |= {"ca_certs": kibana.ca_certs, "client_cert": None, "client_key": None}
        if kibana.api_key or kibana.api_key_file:
            overrides |= dict.fromkeys(("username", "password", "password_file"))
            overrides |= {"api_key": kibana.api_key, "api_key_file": kibana.api_key_file}
        super().__init__(cluster.model_copy(update=overrides))
        self.id, self.path = kibana.space, f"/s/{kibana.space}"

    def exists(self) -> bool:
        return self.call_api("GET", f"/api/spaces/space/{self.id}", ignore=[404]).get("id") == self.id

    def get_rule(self, rule_id: str) -> Json | None:
        response = self.call_api("GET", self.path + RULES_PATH, params={"rule_id": rule_id}, ignore=[404])
        return response if response.get("rule_id") == rule_id else None

    def list_rule_copies(self, rule_id: str) -> list[Json]:
        """Return every rule that has `rule_id`, oldest first. Kibana does not enforce that it is unique."""
        params: Json = {"filter": f'alert.attributes.params.ruleId: "{rule_id}"', "per_page": 100}
        rules = self.call_api("GET", f"{self.path}{RULES_PATH}/_find", params=params).get("data", [])
        return sorted(
            (rule for rule in rules if rule["rule_id"] == rule_id), key=lambda rule: rule.get("created_at", "")
        )

    def create_rule(self, rule: Json) -> None:
        """Send the request at most once, since two that overlap can both create the rule."""
        try:
            self.call_api("POST", self.path + RULES_PATH, rule, ignore=[409], retry=False)
        except ClusterError as error:
            if not error.is_transient:
                raise
            # Kibana may complete a request whose reply was lost.
            if not self.retry_until(lambda: self.get_rule(rule["rule_id"]), bool):
                hint = f'The rule "{rule["name"]}" may still appear. Wait a few minutes, then repeat `molehill setup`.'
                raise ClusterError(f"{error} {hint}", status=error.status) from None

    def import_ndjson(self, path: str, ndjson: bytes) -> Json:
        """Upload `ndjson` to the import route `path`. Raise on rejected objects, which Kibana reports with 200."""
        form = encode_multipart_formdata({"file": ("molehill.ndjson", ndjson, "application/ndjson")})
        response = self.call_api("POST", self.path + path, form, {"overwrite": True})
        if response.get("errors") or not response.get("success"):
            causes = [
                f"\n  {failure.get('id')}: {orjson.dumps(failure.get('error')).decode()[:600]}"
                for failure in response.get("errors", [])
            ]
            raise ClusterError(f"Kibana refused the import at {self.url}{self.path}{path}.{''.join(causes)}")
        return response

    def _build_status_error(self, request: str, status: int, response: bytes) -> ClusterError:
        try:
            # A 401 response or a proxy's error page may quote the credentials.
            cause = "" if status == 401 else f" ({str(orjson.loads(response)['message'])[:600]})"
        except ValueError, LookupError, TypeError:
            cause = ""
        hint = _HINTS_BY_STATUS.get(status, "" if cause and status != 404 else self.wrong_url_hint)
        if re.search("encryption ?key", cause, re.IGNORECASE):
            hint = "Detection rules need xpack.encryptedSavedObjects.encryptionKey in kibana.yml, and a restart."
        message = f"{request} failed with status {status}{cause}. {hint}".strip()
        return ClusterError(message, status=status, is_transient=status in TRANSIENT_STATUSES)

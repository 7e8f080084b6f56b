"""A mock Kibana on a loopback port, based on the source of its routes. It is not verified against a real Kibana."""

import json
import re
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, urlsplit

from support.cluster_resources import index_events

RULES_PATH, SAVED_OBJECTS_PATH = "/api/detection_engine/rules", "/api/saved_objects"
NOT_FOUND = 404, {"statusCode": 404, "error": "Not Found", "message": "Not Found"}


def convert_kql(kql):
    """Convert `kql` to a query. Molehill's KQL differs from Lucene syntax only in the case of its operators."""
    return {"query_string": {"query": re.sub(r"\b(and|not) ", lambda operator: operator[0].upper(), kql) or "*"}}


class MockKibana:
    """`replies` maps "PATH_SUFFIX[ METHOD]" to queued (status, body) responses, which override the default one."""

    def __init__(self, tls=None):
        self.spaces, self.rules, self.objects, self.requests, self.replies = {}, {}, {}, [], {}
        self.duplicate_rules = []  # (space, rule): duplicates of `rules`, as concurrent requests create
        self.settings = {}  # advanced settings that differ from the defaults, by space
        self.lost_replies = 0  # number of upcoming rule creations that succeed but return 504
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.mock = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}/base"

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        self.requests.append((method, url.path, headers))
        for suffix, replies in self.replies.items():
            if f"{url.path} {method}".endswith((suffix, f"{suffix} {method}")) and replies:
                return replies.pop(0)
        if method != "GET" and "kbn-xsrf" not in headers:
            return 400, {"message": "Request must contain a kbn-xsrf header."}
        if not (path_match := re.fullmatch(r"/base(?:/s/([^/]+))?(/api/.*)", url.path)):
            return NOT_FOUND
        space, path = path_match.groups()
        if space and space not in self.spaces:
            return NOT_FOUND
        if path.endswith("/_import"):
            [file] = message_from_bytes(f"content-type: {headers['content-type']}\n\n".encode() + body).get_payload()
            if file.get_param("name", header="content-disposition") != "file" or file.get_filename()[-7:] != ".ndjson":
                return 400, {"message": "Invalid file extension"}
            content = [json.loads(line) for line in file.get_payload(decode=True).splitlines()]
        else:
            content = body and json.loads(body)
        return self._route(method, space or "default", path, dict(parse_qsl(url.query)), content)

    def _route(self, method, space, path, query, content):
        if method == "GET" and path.startswith("/api/spaces/space/"):
            return (200, resource) if (resource := self.spaces.get(path.rpartition("/")[2])) else NOT_FOUND
        if (method, path) == ("POST", "/api/spaces/space"):
            return (409, {}) if content["id"] in self.spaces else (200, self.spaces.setdefault(content["id"], content))
        if (method, path) == ("GET", RULES_PATH):
            return (200, resource) if (resource := self.rules.get((space, query["rule_id"]))) else NOT_FOUND
        if (method, path) == ("PATCH", RULES_PATH):
            self.rules[space, content["rule_id"]] |= content
            return 200, self.rules[space, content["rule_id"]]
        if path == "/api/kibana/settings":
            self.settings.setdefault(space, {}).update(content["changes"] if method == "POST" else {})
            return 200, {"settings": {key: {"userValue": value} for key, value in self.settings[space].items()}}
        if (method, path) == ("POST", RULES_PATH):
            return self._create_rule(space, content)
        if (method, path) == ("GET", f"{RULES_PATH}/_find"):
            return 200, self._find_rules(space, query["filter"])
        if (method, path) == ("POST", f"{SAVED_OBJECTS_PATH}/_import"):
            return 200, self._import(space, content, query.get("overwrite") == "true")
        if (method, path) == ("POST", f"{SAVED_OBJECTS_PATH}/_export"):
            exported = [
                saved_object
                for object_space, saved_object in self.objects.values()
                if object_space == space and saved_object["type"] in content["type"]
            ]
            return 200, "\n".join(map(json.dumps, exported))
        return NOT_FOUND

    def _create_rule(self, space, rule):
        if self.rules.setdefault((space, rule["rule_id"]), rule) is not rule:
            return 409, {"message": f'rule_id: "{rule["rule_id"]}" already exists'}
        if self.lost_replies:
            self.lost_replies -= 1
            return 504, b"Gateway Timeout"
        return 200, rule

    def _find_rules(self, space, kql):
        rule_id = re.fullmatch(r'alert\.attributes\.params\.ruleId: "(.+)"', kql)[1]
        stored = [*self.duplicate_rules, *((rule_space, rule) for (rule_space, _), rule in self.rules.items())]
        defaults = {"id": "original", "created_at": "2026-01-01T00:00:00.000Z"}
        matching = [defaults | rule for rule_space, rule in stored if (rule_space, rule["rule_id"]) == (space, rule_id)]
        return {"page": 1, "total": len(matching), "data": matching}

    def _import(self, space, objects, overwrite):
        results, errors = [], []
        for saved_object in objects:
            key = (saved_object["type"], saved_object["id"])
            result = {"type": saved_object["type"], "id": saved_object["id"]}
            if key in self.objects and self.objects[key][0] != space:
                results.append(result | {"destinationId": "regenerated"})
            elif key in self.objects and not overwrite:
                errors.append(result | {"error": {"type": "conflict"}})
            else:
                self.objects[key] = space, saved_object
                results.append(result)
        return {"success": not errors, "successResults": results} | ({"errors": errors} if errors else {})

    def run_rules(self, cluster):
        """Run each enabled query rule: copy every new hit, once, into the alerts index of the rule's space."""
        for (space, rule_id), rule in self.rules.items():
            if rule["enabled"] and rule["type"] == "query":
                for hit in search_rule_hits(cluster, rule):
                    if hit["_id"] not in (promoted_ids := rule.setdefault("promoted", [])):
                        promoted_ids.append(hit["_id"])
                        alert = build_alert_fields(rule, hit["_source"]["event"]) | {"kibana.space_ids": [space]}
                        alert |= {"kibana.alert.ancestors": [{"id": hit["_id"]}], "kibana.alert.rule.rule_id": rule_id}
                        index_events(cluster, f".alerts-security.alerts-{space}", [alert])


def search_rule_hits(cluster, rule):
    [index] = rule["index"]
    cluster.call_api("POST", f"/{index}/_refresh")
    recent = {"range": {rule["timestamp_override"]: {"gte": rule["from"]}}}
    body = {"size": 100, "query": {"bool": {"filter": [recent, convert_kql(rule["query"])]}}}
    return cluster.call_api("POST", f"/{index}/_search", body)["hits"]["hits"]


def build_alert_fields(rule, event):
    """Return the severity and risk score of the Kibana alert that `rule` creates from `event`."""
    severities = {int(entry["value"]): entry["severity"] for entry in rule.get("severity_mapping", [])}
    risk_scores = [event[entry["field"].removeprefix("event.")] for entry in rule.get("risk_score_mapping", [])]
    return {
        "kibana.alert.severity": severities.get(event["severity"], rule["severity"]),
        "kibana.alert.risk_score": [*risk_scores, rule["risk_score"]][0],
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, reply = self.server.mock.answer(self.command, self.path, self.headers, body)
        content_type = {dict: "application/json", str: "application/ndjson", bytes: "text/html"}[type(reply)]
        text = json.dumps(reply) if isinstance(reply, dict) else reply
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode() if isinstance(text, str) else text)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass

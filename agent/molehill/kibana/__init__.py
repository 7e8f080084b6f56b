"""Rules and dashboards, and their installation in Kibana."""

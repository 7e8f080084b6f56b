"""Write alerts, risk and health to the cluster, and reconcile the data directory with it."""

# Set the URLs and the image, and create the Secret. See docs/deployment.md.
#   kubectl create secret generic molehill --from-file=api-key --from-file=ca.pem
apiVersion: v1
kind: ConfigMap
metadata:
  name: molehill
data:
  molehill.yaml: |
    elasticsearch:
      url: https://es.example.com:9200
      api_key_file: /etc/molehill/secret/api-key
      ca_certs: /etc/molehill/secret/ca.pem  # leave it out if the certificate is from a public CA
    kibana:
      url: https://kibana.example.com:5601  # as analysts reach it, since alerts link to it
    indices: ["logs-*"]
    monitoring:
      address: 0.0.0.0  # probes come from outside the pod
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: molehill
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: molehill
spec:
  # One agent owns the data directory.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: molehill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: molehill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9478"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: molehill
          image: molehill:0.1.0
          env:
            - {name: MOLEHILL_CONFIG, value: /etc/molehill/config/molehill.yaml}
          ports:
            - {name: metrics, containerPort: 9478}
          # Not /health: a restart mends neither an outage nor a long first start, and an unready pod may go unscraped.
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/molehill}
            - {name: config, mountPath: /etc/molehill/config, readOnly: true}
            - {name: secret, mountPath: /etc/molehill/secret, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: molehill}}
        - {name: config, configMap: {name: molehill}}
        - {name: secret, secret: {secretName: molehill, defaultMode: 288}}  # 0440
        - {name: tmp, emptyDir: {}}

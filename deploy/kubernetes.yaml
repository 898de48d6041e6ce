# Recorders behind a Service. Build the image from deploy/Containerfile, and make the home a secret:
#
#   tar -C cloud -czf home.tgz .
#   kubectl create secret generic grt-recorder-home --from-file=home.tgz
#
# After changing the home or its policy, replace the secret and `kubectl rollout restart`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grt-recorder
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: grt-recorder}
  template:
    metadata:
      labels: {app: grt-recorder}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8470"}
    spec:
      # This must be longer than preStop's pause and drain_seconds together.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: unpack-home
          image: grt-recorder
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "mkdir -p /state/home && tar -xzf /secret/home.tgz -C /state/home"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: state, mountPath: /state}
      containers:
        - name: recorder
          image: grt-recorder
          imagePullPolicy: IfNotPresent
          env:
            - {name: GRT_HOME, value: /state/home}
            # IPv6 and IPv4 together, or IPv4 alone on a node without IPv6.
            - {name: GRT_SERVE_HOST, value: "::"}
            - {name: GRT_SERVE_WORKERS, value: "16"}
            # A recording should reach its own limit before the container runs out of memory. Several large
            # ones at once could still exceed the container's limit, so use fewer workers for very large models.
            - {name: GRT_SERVE_MEMORY_MIB, value: "1024"}
            - {name: GRT_SERVE_DRAIN_SECONDS, value: "60"}
          ports:
            - {name: recorder, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: recorder}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: recorder}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: recorder}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The Service takes a moment to stop sending devices here.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: secret, secret: {secretName: grt-recorder-home}}
        - {name: state, emptyDir: {medium: Memory}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: grt-recorder
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: grt-recorder}
  ports:
    - {name: recorder, port: 8470, targetPort: recorder}

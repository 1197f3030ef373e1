# What the manifests expect of a cluster. The CRDs are stand-ins, written for
# these tests: they know only the fields that we use, so a misspelt one fails.
apiVersion: v1
kind: Namespace
metadata: {name: opensandbox-dataplane}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sandboxpools.sandbox.fast.io}
spec:
  group: sandbox.fast.io
  scope: Namespaced
  names: {kind: SandboxPool, plural: sandboxpools}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [capacity, fastletTemplate]
              properties:
                runtime: &text {type: string}
                maxSandboxesPerPod: &number {type: integer}
                capacity:
                  type: object
                  required: [poolMin, poolMax, bufferMin, bufferMax]
                  properties: {poolMin: *number, poolMax: *number, bufferMin: *number, bufferMax: *number}
                sandboxResources: {type: object, properties: {cpu: *text, memory: *text, pids: *number}}
                # The test validates this as a Pod.
                fastletTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
                infraComponents:
                  type: array
                  items:
                    type: object
                    properties:
                      name: *text
                      delivery: *text
                      endpoint: {type: object, properties: {protocol: *text, port: *number}}
                      process:
                        type: object
                        properties:
                          command: &texts {type: array, items: *text}
                          healthCheck: {type: object, properties: {tcpConnect: {type: object}, timeoutSeconds: *number}}
                actionHandlers:
                  type: array
                  items: {type: object, properties: {name: *text, targetHTTPPort: *number, hooks: *texts}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sandboxes.sandbox.fast.io}
spec:
  group: sandbox.fast.io
  scope: Namespaced
  names: {kind: Sandbox, plural: sandboxes}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status:
              type: object
              properties:
                placement: {type: object, properties: {fastletName: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                selector:
                  type: object
                  properties:
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        properties:
                          key: &text {type: string}
                          operator: *text
                          values: &texts {type: array, items: *text}
                podMetricsEndpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: *text
                      interval: *text
                      relabelings:
                        type: array
                        items: {type: object, properties: {action: *text, targetLabel: *text, replacement: *text, sourceLabels: *texts}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            # promtool validates this.
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}

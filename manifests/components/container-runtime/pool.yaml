- {op: replace, path: /spec/runtime, value: container}
# With any other runtime than Firecracker, the pool controller refuses `delivery: host-process`.
- {op: remove, path: /spec/infraComponents}
# A custom resource's lists can be patched only by position, so each `test` checks a position first.
- {op: test, path: /spec/fastletTemplate/spec/containers/0/env/0/name, value: FAST_SANDBOX_RUNTIME_AGENT_SOCKET}
- {op: remove, path: /spec/fastletTemplate/spec/containers/0/env/0}
- {op: test, path: /spec/fastletTemplate/spec/containers/0/volumeMounts/0/name, value: firecracker-runtime}
- {op: remove, path: /spec/fastletTemplate/spec/containers/0/volumeMounts/0}
- {op: test, path: /spec/fastletTemplate/spec/containers/1/volumeMounts/2/name, value: firecracker-state}
- {op: remove, path: /spec/fastletTemplate/spec/containers/1/volumeMounts/2}
- {op: test, path: /spec/fastletTemplate/spec/volumes/0/name, value: firecracker-runtime}
- {op: remove, path: /spec/fastletTemplate/spec/volumes/0}

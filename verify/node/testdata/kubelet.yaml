apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $CA}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
# Leave the machine's OOM scores and sysctls alone.
oomScoreAdj: 0
protectKernelDefaults: true
# For the stand-in Fastlet, which is not privileged. It applies to the pod's own namespace.
allowedUnsafeSysctls: [net.ipv4.ip_forward]
clusterDNS: [$DNS_SERVICE]
clusterDomain: cluster.local
resolvConf: $RESOLV_CONF
volumePluginDir: /run/volume-plugins
# There is no registry to pull a collected image from.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}

# shellcheck shell=bash
# The start-up file of the sandbox's shell.
PS1='sandbox$ '

pod() { $LAB_POD "$@"; }
egress() { pod egress "$@"; }
logs() { tail -n "${1:-20}" "$LAB_LOG"; }

cat <<'END'

You are in a sandbox named "you", behind the real egress binary. Its network is
a lab: example.com and every name under .test exist, and nothing leaves it.

  curl https://pypi.test              allowed by policy.json
  curl https://example.com            allowed by rules/allow.always
  dig paste.test                      NXDOMAIN: the default is deny
  curl -m 2 https://198.51.100.20     times out: no lookup opened that address

rules/ is the ConfigMap and policy.json your policy. Saving a file applies it.

  echo paste.test >> rules/allow.always
  echo 10.0.0.0/33 >> rules/deny.always          refused, with the line
  echo '{"defaultAction":"allow"}' > policy.json

  pod nft list ruleset                runs a command in the pod
  egress --help                       the operator's commands
  logs                                the end of the daemon's log

Ctrl-D ends it all. Your other files are the real ones: only the network is fenced.

END

# shellcheck shell=bash
# The start-up file of the sandbox's shell.
PS1='sandbox$ '

pod() { $LAB_POD --wd="$PWD" "$@"; }
egress() { pod egress "$@"; }
logs() { tail -n "${1:-20}" "$LAB_LOG"; }

cat <<'END'

You are in a sandbox named "you", behind the real egress binary. Its network is
a lab: example.com and every name under .test exist, and nothing leaves it.

  curl https://pypi.test              allowed by policy.json
  curl https://example.com            allowed by rules/allow.always
  dig paste.test                      NXDOMAIN: the default is deny
  curl -m 2 https://198.51.100.20     times out: no lookup opened that address

Ask why, as an operator would:

  egress explain you paste.test       the rule that decides, and what would change it
  egress events --denied              what was blocked
  egress check rules                  mistakes in the rule files
  egress suggest you                  a policy for what you have used

You also play the platform: rules/ is the ConfigMap, policy.json your policy and
vault.json your vault. Saving a file applies it.

  curl -i https://git.test/team/app/x            401: curl has no token
  cp example-vault.json vault.json               now egress adds it, and hides its echo
  echo '{"egress":[{"action":"allow","target":"git.test","http":[{"paths":["/team/app/*"]}]}]}' > policy.json
  curl https://git.test/team/other/x             403: the HTTP rule allows one repository

  echo paste.test >> rules/allow.always
  echo 10.0.0.0/33 >> rules/deny.always          refused, with the line
  echo '{"defaultAction":"allow"}' > policy.json
  echo '{"allow_out":["a.test"]}' > policy.json  every connection's name is checked:
  curl https://b.test --connect-to ::a.test:     reset, though both share an address

  pod nft list ruleset                runs a command in the pod
  egress --help                       the other commands
  logs                                the end of the daemon's log

Ctrl-D ends it all. Your other files are the real ones: only the network is fenced.

END

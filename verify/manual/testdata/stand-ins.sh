# shellcheck shell=bash
# What the examples call and the lab does not have. Each stand-in checks what it can, and reaches nothing.
# egress and curl are real. ROOT is the repository.

PATH=$PWD/bin:$PATH # egress cannot call a function of the shell
set -o pipefail
trap 'echo "FAILED $?: $BASH_COMMAND" >&2' ERR

kubectl() {
	case " $* " in
	*" exec "*)
		while [[ $1 != -- ]]; do shift; done
		"${@:2}"
		;;
	*" get configmap "*) cat "$ROOT/manifests/base/configmap.yaml" ;;
	*" apply -k manifests/"*) test -f "$ROOT/${*: -1}/kustomization.yaml" ;;
	*" -f - "*) cat ;;
	" apply -f "*.yaml" ") cp "$3" applied.yaml ;;
	esac
}

docker() { [[ $1 != build ]] || test -f "$ROOT/${*: -1}/Dockerfile"; }

# The script reads its options in order, so it refuses an unknown one before it gets to --help.
verify/network-security-rules.sh() { "$ROOT/verify/network-security-rules.sh" "$@" --help; }

# TestWhatIsNamedExists looks up their targets, packages and tests.
make() { :; }
go() { :; }

sudo() { "$@"; }

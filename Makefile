VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
PREFIX ?= /usr/local
ARCHES ?= amd64 arm64
PACKAGES ?= ./...

GO_BUILD = CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X main.version=$(VERSION)"
# Go's test cache cannot see the daemon's sources behind the lab's binary, hence -count=1. make lint does the vetting.
GO_TEST = go test -count=1 -vet=off
SCRIPTS = .ci/run $(shell find verify -name '*.sh')

# verify/need-tools.sh puts here what the distribution does not have.
export TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fastlet-egress
export PATH := $(if $(KUBEBUILDER_ASSETS),$(KUBEBUILDER_ASSETS):)$(PATH):$(TOOLS)/bin
BENCH_TOOLS = dnsmasq dnsperf h2load haproxy ip nft
TEST_TOOLS = $(sort cc conntrack curl dig git nsenter openssl ping $(BENCH_TOOLS))
KUBE_TOOLS = cc curl etcd ip kube-apiserver kubectl nft nsenter promtool
IMAGE_TOOLS = buildah curl nft nsenter setpriv
KERNEL_TOOLS = conntrack curl depmod dig git ip mke2fs nft nsenter openssl ping qemu-system-x86_64 xz
MEMORY_TOOLS = curl nft nsenter
NODE_TOOLS = containerd ctr curl etcd host-local ip iptables kube-apiserver kube-controller-manager kube-proxy \
	kube-scheduler kubectl kubelet nft nsenter openssl runc unshare
CLIENT_TOOLS = apt-get certutil chromium curl git javac nft node npm psql python3-grpcio python3-pip python3-websockets ssh
LINT_TOOLS = golangci-lint shellcheck

# The suites that have a make target of their own, so that go test ./... leaves them out.
TAGS = clients,image,kernels,kube,memory,node
OPTIONAL_FEATURES = arp,bridge,connlimit,counter,fib,limit,log,mangle,numgen,objref,reject,socket,zones

.PHONY: help build install dist demo shell tools test test-kube test-image test-memory test-kernels test-plain-kernel test-node test-clients soak bench lint clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the static binary bin/egress
	$(GO_BUILD) -o bin/egress ./cmd/egress

install: build ## Install it as $(DESTDIR)$(PREFIX)/bin/egress
	install -D -m 0755 bin/egress "$(DESTDIR)$(PREFIX)/bin/egress"

dist: ## Pack Linux archives and their checksums in dist/
	rm -rf dist
	set -e; for arch in $(ARCHES); do \
		name="egress-$(VERSION)-linux-$$arch"; \
		GOOS=linux GOARCH=$$arch $(GO_BUILD) -o "dist/$$name/egress" ./cmd/egress; \
		cp -R $(wildcard README.md) docs manifests verify/network-security-rules.sh "dist/$$name/"; \
		tar -C dist --sort=name --owner=0 --group=0 --exclude='*.go' -czf "dist/$$name.tar.gz" "$$name"; \
		rm -r "dist/$$name"; \
	done
	cd dist && sha256sum -- *.tar.gz > SHA256SUMS

demo: ## Watch the real binary police two sandboxes in the lab
	@go run ./verify/demo

shell: ## Open a shell in a sandbox of the lab
	@verify/need-tools.sh curl dig nft nsenter
	@go run ./verify/shell

tools: ## Install what the tests and linters need
	@verify/need-tools.sh $(sort $(TEST_TOOLS) $(KUBE_TOOLS) $(IMAGE_TOOLS) $(KERNEL_TOOLS) $(NODE_TOOLS) $(CLIENT_TOOLS) $(LINT_TOOLS))

# The first go test stops with advice where namespaces are forbidden, instead of
# skipping every kernel test. Lab tests mostly wait, hence -parallel.
test: ## Run the tests with the race detector (PACKAGES, TESTFLAGS)
	@verify/need-tools.sh $(TEST_TOOLS)
	@CI=true $(GO_TEST) -race ./verify/isolate
	$(GO_TEST) -race -parallel 8 -timeout 12m $(TESTFLAGS) $(PACKAGES)

test-kube: ## Test the manifests and the watch against a real API server
	@verify/need-tools.sh $(KUBE_TOOLS)
	CI=true $(GO_TEST) -race -parallel 8 -tags kube $(TESTFLAGS) ./verify/kube

# The image is built with no network, from this machine's module cache.
test-image: ## Build the Dockerfiles with buildah and run them (needs root)
	@verify/need-tools.sh $(IMAGE_TOOLS)
	go mod download
	CI=true $(GO_TEST) -race -tags image $(TESTFLAGS) ./verify/image

# The race detector's shadow memory would be most of what the daemon uses.
test-memory: ## Load the daemon at a pool's memory limit (needs root)
	@verify/need-tools.sh $(MEMORY_TOOLS)
	CI=true CGO_ENABLED=0 $(GO_TEST) -timeout 20m -tags memory $(TESTFLAGS) ./verify/memory

test-kernels: ## Test on Debian's Linux 5.10, 6.1 and 6.12 under qemu (KERNELS)
	@verify/need-tools.sh $(KERNEL_TOOLS)
	verify/kernels/run.sh $(KERNELS)

test-plain-kernel: ## Run the end-to-end tests with every optional kernel feature off
	@verify/need-tools.sh $(TEST_TOOLS)
	CI=true CGO_ENABLED=0 LAB_DISABLE=$(OPTIONAL_FEATURES) $(GO_TEST) -parallel 8 $(TESTFLAGS) ./verify/e2e ./verify/proxied ./verify/sidecar

# The daemon goes into an image and runs at its real limits, so it is static and has no race detector.
test-node: ## Run the manifests on a real kubelet (needs root and cgroup v1)
	@verify/need-tools.sh $(NODE_TOOLS)
	CI=true CGO_ENABLED=0 $(GO_TEST) -parallel 8 -tags node $(TESTFLAGS) ./verify/node

test-clients: ## Run pip, npm, go, apt, git, psql, gRPC and Chromium under policies
	@verify/need-tools.sh $(CLIENT_TOOLS)
	CI=true CGO_ENABLED=0 $(GO_TEST) -parallel 4 -tags clients $(TESTFLAGS) ./verify/clients

# One package at a time, as an overloaded kernel drops packets, and the endurance tests allow for no loss.
soak: ## Run the model, endurance and noisy-neighbour tests at full length
	@verify/need-tools.sh $(TEST_TOOLS)
	SOAK=1 CGO_ENABLED=0 $(GO_TEST) -p 1 -timeout 60m $(TESTFLAGS) ./verify/model/... ./verify/vault/... ./verify/endurance/...
	SOAK=1 CGO_ENABLED=0 $(GO_TEST) -timeout 60m -tags memory -run TestNoisyNeighbours $(TESTFLAGS) ./verify/memory

bench: ## Measure the daemon beside references (BENCHFLAGS=-h lists options)
	@verify/need-tools.sh $(BENCH_TOOLS) mitmdump
	@go run ./verify/bench $(BENCHFLAGS)

# golangci-lint's cache holds paths, so one that checkouts share reports findings in another's files.
lint: ## Run go vet, golangci-lint and shellcheck
	@verify/need-tools.sh $(LINT_TOOLS)
	CGO_ENABLED=0 go vet -tags $(TAGS) ./...
	CGO_ENABLED=0 GOLANGCI_LINT_CACHE="$(CURDIR)/bin/lint-cache" golangci-lint run --allow-parallel-runners --build-tags $(TAGS) ./...
	shellcheck $(SCRIPTS)

clean: ## Delete bin/ and dist/
	rm -rf bin dist

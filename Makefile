VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
PREFIX ?= /usr/local
ARCHES ?= amd64 arm64
PACKAGES ?= ./...

GO_BUILD = CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X main.version=$(VERSION)"
SCRIPTS = .ci/run $(shell find verify -name '*.sh')

.PHONY: help build install dist demo shell test bench lint clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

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

# The first go test stops with advice where namespaces are forbidden, instead of
# skipping every kernel test. Go's test cache cannot see the daemon's sources
# behind the lab's binary, hence -count=1. Lab tests mostly wait, hence -parallel.
test: ## Run all tests with the race detector (PACKAGES, TESTFLAGS)
	@verify/need-tools.sh cc curl dig ip nft nsenter ping
	@CI=true go test -race -count=1 ./verify/isolate
	go test -race -count=1 -parallel 8 -timeout 12m $(TESTFLAGS) $(PACKAGES)

bench: ## Measure lookups, activation and memory (BENCHFLAGS=-h lists options)
	@go run ./verify/bench $(BENCHFLAGS)

lint: ## Run go vet, golangci-lint and shellcheck
	@verify/need-tools.sh shellcheck
	go vet ./...
	golangci-lint run ./...
	shellcheck $(SCRIPTS)

clean: ## Delete bin/ and dist/
	rm -rf bin dist

# docs/testing.md describes the targets.

GO ?= $(or $(shell command -v go),/usr/local/go/bin/go)
VERSION ?= $(or $(shell git describe --tags --always --dirty 2>/dev/null),unknown)
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/netagent

GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
LAB := $(CURDIR)/test/lab/lab
TAGS := e2e

export CGO_ENABLED := 0
# The same flags everywhere, so that the build, the tests and the tools share what is compiled.
export GOFLAGS := $(sort $(shell $(GO) env GOFLAGS) -trimpath -buildvcs=false)
export PATH := $(dir $(GO)):$(PATH)
export NETAGENT := $(CURDIR)/bin/netagent

.PHONY: build lint test test-packages packages-trixie packages-bookworm test-e2e soak root-trixie root-bookworm clean

build:
	$(GO) build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/netagent ./cmd/netagent

$(GOLANGCI):
	GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

lint: $(GOLANGCI)
	$(GO) vet -tags $(TAGS) ./...
	$(GOLANGCI) run --build-tags $(TAGS) ./...

root-trixie root-bookworm: root-%:
	LAB_SUITE=$* $(LAB) install

# The installs and the package tests mostly wait, so the compiler and the linters work meanwhile.
test:
	$(MAKE) -j3 --output-sync=target test-packages build lint test-install
	$(MAKE) test-e2e

test-packages: packages-trixie packages-bookworm

packages-trixie: root-trixie
	LAB_SUITE=trixie $(GO) test -count=1 -p 3 -exec '$(LAB) exec' ./...

packages-bookworm: root-bookworm
	LAB_SUITE=bookworm $(GO) test -count=1 -exec '$(LAB) exec' ./pkg/rpcclient/...

# Each package starts a lab of its own. The longest begin first, and the flood, which times its answers, runs alone.
test-e2e: build
	$(GO) test -count=1 -tags e2e -p 2 -timeout 20m $(ARGS) -skip Flood ./test/e2e/threehosts ./test/e2e/onehost ./test/e2e/...
	$(GO) test -count=1 -tags e2e $(ARGS) -run Flood ./test/e2e/onehost

soak: build
	SOAK_OPERATIONS=$(or $(OPERATIONS),500) SOAK_KILLS=$(or $(KILLS),30) SOAK_SEED=$(or $(SEED),$(shell date +%s)) \
		$(GO) test -count=1 -tags e2e -timeout 0 -v ./test/e2e/soak

clean:
	rm -rf bin dist

.PHONY: demo demo-neutron

demo: build
	@demo/standalone.sh

demo-neutron: build
	@demo/neutron.sh

include packaging/packaging.mk
include test/bench/bench.mk

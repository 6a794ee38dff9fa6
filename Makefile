# docs/testing.md describes the targets.

GO ?= $(or $(shell command -v go),/usr/local/go/bin/go)
VERSION := $(or $(VERSION),$(shell packaging/version.sh))
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/netagent

GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
LAB := $(CURDIR)/test/lab/lab
TAGS := e2e
# The last release, from which an upgrade and to which a downgrade must work.
RELEASED := d81c9de
RELEASED_BUILD := $(CACHE)/released-$(RELEASED)/netagent

export CGO_ENABLED := 0
# The same flags everywhere, so that the build, the tests and the tools share what is compiled.
export GOFLAGS := $(sort $(shell $(GO) env GOFLAGS) -trimpath -buildvcs=false)
export PATH := $(dir $(GO)):$(PATH)
export NETAGENT := $(CURDIR)/bin/netagent

.PHONY: build build-race lint test test-packages packages-trixie packages-bookworm test-e2e soak clean
.PHONY: tools lint-scripts root-trixie root-bookworm root-sid root-kernel root-guest

build:
	$(GO) build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/netagent ./cmd/netagent

$(GOLANGCI):
	GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

# gcc is for the race detector. A machine that has them all is not asked for root.
tools:
	command -v shellcheck && command -v gcc && test -e /usr/include/stdlib.h || $(LAB) needs shellcheck gcc libc6-dev

# Every file that starts as a shell script. Their parts are checked where they are sourced.
SCRIPTS = $(shell find .ci demo etc packaging test -type f -exec awk 'FNR == 1 && /^.!.*sh$$/ {print FILENAME}' {} +)

lint-scripts: tools
	shellcheck --external-sources --check-sourced --source-path=SCRIPTDIR $(SCRIPTS)

lint: lint-scripts $(GOLANGCI)
	$(GO) vet -tags $(TAGS) ./...
	$(GOLANGCI) run --build-tags $(TAGS) ./...

root-trixie root-bookworm root-sid: root-%:
	LAB_SUITE=$* $(LAB) install

root-kernel: root-trixie
	LAB_SUITE=trixie LAB_DATAPATH=kernel LAB_SERVICES=vpnaas $(LAB) install

root-guest:
	LAB_SUITE=trixie $(LAB) install-guest

# The installs and the package tests mostly wait, so the compiler and the linters work meanwhile.
test:
	$(MAKE) -j3 --output-sync=target test-packages build lint test-install
	$(MAKE) test-e2e

# The race detector needs cgo. The tags keep Go's own resolver and user lookup, which the static binary has.
# Tests that run themselves as a program must not wait a second for each exit.
RACE := CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 $(GO) test -race -tags netgo,osusergo -timeout 15m

build-race: tools
	CGO_ENABLED=1 $(GO) build -race -tags netgo,osusergo -o bin/netagent-race ./cmd/netagent

test-packages: packages-trixie packages-bookworm

packages-trixie: root-trixie tools
	LAB_SUITE=trixie $(RACE) -count=1 -p 3 -exec '$(LAB) exec' ./...

# Without cgo, as this root's C library may be older than the machine's. Its broker cannot refuse transient queues,
# which is what the cluster is set to do.
packages-bookworm: root-bookworm
	LAB_SUITE=bookworm $(GO) test -count=1 -skip TestCluster -exec '$(LAB) exec' ./pkg/rpcclient/...

# Each package starts a lab of its own. The longest begin first, and the flood, which times its answers, runs alone.
test-e2e: build build-race
	$(GO) test -count=1 -tags e2e -p 2 -timeout 20m $(ARGS) -skip Flood ./test/e2e/threehosts ./test/e2e/onehost ./test/e2e/...
	$(GO) test -count=1 -tags e2e $(ARGS) -run Flood ./test/e2e/onehost

REAL := real-kernel real-firewall real-neutron29-threehosts real-cluster real-neutron29-onehost real-upgrade real-guests
REAL += real-vpn-stock real-vpn real-vpn-kernel real-standalone real-large
REAL_TEST := $(GO) test -count=1 -tags e2e -timeout 30m $(ARGS)
# kolla-ansible's queues, and a folder that no other part uses.
NEUTRON29 = LAB_SUITE=sid LAB_QUEUES=quorum LAB_DIR=/tmp/netagent-lab-sid-$(@:real-neutron29-%=%)

.PHONY: test-real real-labs real-long-stop real-neutron29 $(REAL)

# No install while a lab runs. A part that fails does not stop the others. The long stop is nearly idle, so it runs
# beside them.
test-real:
	$(MAKE) -j3 --output-sync=target build root-kernel root-sid root-guest $(RELEASED_BUILD)
	$(MAKE) -j2 --output-sync=target --keep-going real-long-stop real-labs

# Two parts at a time, the longest first.
real-labs:
	$(MAKE) -j2 --output-sync=target --keep-going --assume-old=build $(REAL)

real-neutron29: real-neutron29-threehosts real-neutron29-onehost

real-neutron29-onehost: build
	$(NEUTRON29) $(REAL_TEST) -run 'FirstPacket|Metadata|Takeover' ./test/e2e/onehost

real-neutron29-threehosts: build
	$(NEUTRON29) $(REAL_TEST) ./test/e2e/threehosts

real-kernel: build
	$(REAL_TEST) ./test/real/kernel

real-firewall: build
	$(REAL_TEST) ./test/real/firewall

real-vpn: build
	$(REAL_TEST) ./test/real/vpn

real-vpn-kernel: build
	LAB_DIR=/tmp/netagent-lab-vpn-kernel $(REAL_TEST) -run ESP ./test/real/vpn/kernel

real-vpn-stock: build
	LAB_DIR=/tmp/netagent-lab-vpn-stock $(REAL_TEST) -run StockAgent ./test/real/vpn/kernel

real-cluster: build
	$(REAL_TEST) -p 1 ./test/real/cluster/...

real-large: build
	$(REAL_TEST) ./test/real/large

real-guests: build
	LAB_SUITE=trixie $(REAL_TEST) -exec '$(LAB) exec' ./test/real/guests/...

real-standalone: build root-kernel root-guest
	LAB_SUITE=trixie $(REAL_TEST) -exec '$(LAB) exec' ./test/real/standalone

real-long-stop:
	LAB_SUITE=trixie NETAGENT_TEST_STOP=10m $(REAL_TEST) -exec '$(LAB) exec' -run NoRequestIsLost ./cmd/netagent

$(RELEASED_BUILD):
	mkdir -p $(@D)/source
	git archive --output=$(@D)/source.tar $(RELEASED)
	tar -xf $(@D)/source.tar -C $(@D)/source
	$(GO) build -C $(@D)/source -ldflags '-s -w -X main.version=$(RELEASED)' -o $@ ./cmd/netagent
	rm -r $(@D)/source $(@D)/source.tar

real-upgrade: build $(RELEASED_BUILD)
	NETAGENT_RELEASED=$(RELEASED_BUILD) $(REAL_TEST) ./test/real/upgrade

soak: build-race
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

PREFIX ?= /usr/local
DIST ?= dist
# Any of amd64 and arm64.
ARCHITECTURES ?= $(shell $(GO) env GOHOSTARCH)
# Debian's tools want an address in angle brackets after the name.
MAINTAINER ?= The netagent maintainers
NFPM_VERSION := v2.48.0
NFPM := $(CACHE)/nfpm-$(NFPM_VERSION)/nfpm
STAGE = $(DIST)/stage

to = $(DESTDIR)$(PREFIX)/$(1)
# write COMMAND,PATH: installs what the command prints.
write = install -d $(dir $(call to,$(2))) && $(1) >$(call to,$(2)) && chmod 644 $(call to,$(2))
# unit_file FILE,SED_SCRIPT,PATH
unit_file = $(call write,sed -e 's|/usr/bin/netagent|$(PREFIX)/bin/netagent|' -e '$(2)' etc/$(1),lib/systemd/system/$(3))

.PHONY: install package package-all test-install

install: build
	install -D -m755 bin/netagent $(call to,bin/netagent)
	$(call unit_file,netagent.service,,netagent.service)
	$(call unit_file,stock-agent.dropin,s/@ROLE@/l3/,neutron-l3-agent.service.d/netagent.conf)
	$(call unit_file,stock-agent.dropin,s/@ROLE@/dhcp/,neutron-dhcp-agent.service.d/netagent.conf)
	$(call unit_file,stock-agent.dropin,s/@ROLE@/metadata/; /hand-back/q,neutron-metadata-agent.service.d/netagent.conf)
	install -D -m644 etc/60-netagent.sysctl $(call to,lib/sysctl.d/60-netagent.conf)
	$(call write,bin/netagent man,share/man/man8/netagent.8)
	$(call write,bin/netagent completion bash,share/bash-completion/completions/netagent)
	$(call write,bin/netagent completion zsh,share/zsh/site-functions/_netagent)
	$(call write,bin/netagent completion fish,share/fish/vendor_completions.d/netagent.fish)
	install -D -m644 -t $(call to,share/doc/netagent) README.md CHANGELOG.md LICENSE
	install -D -m644 -t $(call to,share/doc/netagent/docs) docs/*
	install -D -m644 -t $(call to,share/doc/netagent/examples) $(wildcard $(addprefix etc/*.,ini conf yaml json default))

$(NFPM):
	GOBIN=$(@D) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

package: export VERSION := $(VERSION)
package: export MAINTAINER := $(MAINTAINER)
package: export SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)
# nfpm would give the changelog of a .deb the name that is for repackaged programs, so only the .rpm's is left to it.
package: build $(NFPM)
	rm -rf $(STAGE) $(DIST)/netagent*.deb $(DIST)/netagent*.rpm
	$(MAKE) --assume-old=build install DESTDIR=$(STAGE)/root PREFIX=/usr
	gzip -9n $(STAGE)/root/usr/share/man/man8/netagent.8
	ln -s $(CURDIR)/packaging $(STAGE)/
	packaging/copyright.sh >$(STAGE)/copyright
	packaging/changelog.sh deb >$(STAGE)/changelog && gzip -9n $(STAGE)/changelog
	packaging/changelog.sh rpm >$(STAGE)/changelog.yaml
	cp packaging/nfpm.yaml $(STAGE)/deb.yaml
	sed '$$a changelog: changelog.yaml' packaging/nfpm.yaml >$(STAGE)/rpm.yaml
	set -e; for GOARCH in $(ARCHITECTURES); do \
		export GOARCH; \
		$(GO) build -ldflags '-s -w -X main.version=$(VERSION)' -o $(STAGE)/netagent ./cmd/netagent; \
		for format in deb rpm; do env -C $(STAGE) $(NFPM) package --config $$format.yaml --packager $$format --target ../; done; \
	done
	rm -r $(STAGE)

package-all:
	$(MAKE) package ARCHITECTURES='amd64 arm64'

test-install: package root-trixie
	LAB_SUITE=trixie $(LAB) exec test/installed.sh $(DIST)/netagent_*.deb

REAL_PACKAGES := $(CURDIR)/dist/real
REAL += real-systemd-vm real-systemd real-image real-packages

.PHONY: lab-extras real-inputs real-systemd-vm real-systemd real-image real-packages

lab-extras:
	test/lab/extras

# No install while a lab runs.
test-real: lab-extras

RELEASED_PACKAGE := $(CACHE)/released-$(RELEASED)/package

$(RELEASED_PACKAGE):
	mkdir -p $@.source
	git archive $(RELEASED) | tar -x -C $@.source
	$(MAKE) -C $@.source package VERSION=$(RELEASED) PACKAGE_VERSION=0.0.1
	mv $@.source/dist $@
	rm -r $@.source

# The other packages are there to upgrade from and to.
real-inputs: build lab-extras $(RELEASED_PACKAGE)
	$(MAKE) --assume-old=build package DIST=$(REAL_PACKAGES) ARCHITECTURES='amd64 arm64'
	$(MAKE) --assume-old=build package DIST=$(REAL_PACKAGES)/next VERSION='$(VERSION)+next'
	ln -sfn $(RELEASED_PACKAGE) $(REAL_PACKAGES)/released

real-systemd: real-inputs
	NETAGENT_PACKAGES=$(REAL_PACKAGES) $(REAL_TEST) ./test/real/systemd

real-systemd-vm: real-inputs
	NETAGENT_PACKAGES=$(REAL_PACKAGES) LAB_DATAPATH=kernel LAB_DIR=/tmp/netagent-lab-systemd-vm $(REAL_TEST) ./test/real/systemd

real-image: real-inputs
	NETAGENT_PACKAGES=$(REAL_PACKAGES) $(REAL_TEST) ./test/real/image

real-packages: real-inputs
	LAB_SUITE=trixie $(LAB) exec test/real/packages/contents.sh $(REAL_PACKAGES) $(VERSION)
	test/real/packages/version.sh

PREFIX ?= /usr/local
NFPM_VERSION := v2.48.0
NFPM := $(CACHE)/nfpm-$(NFPM_VERSION)/nfpm
# Package versions start with a digit. Without a tag, the number of commits keeps them in order.
PACKAGE_VERSION ?= $(or $(shell git describe --tags 2>/dev/null | sed 's/^v//; s/-/+/; s/-/./'),0.0.$(shell git rev-list --count HEAD 2>/dev/null))

to = $(DESTDIR)$(PREFIX)/$(1)
# generate ARGUMENTS,PATH: installs what netagent prints.
generate = install -d $(dir $(call to,$(2))) && bin/netagent $(1) >$(call to,$(2)) && chmod 644 $(call to,$(2))

.PHONY: install package test-install

install: build
	install -D -m755 bin/netagent $(call to,bin/netagent)
	install -D -m644 etc/netagent.service $(call to,lib/systemd/system/netagent.service)
	sed -i 's|^ExecStart=/usr|ExecStart=$(PREFIX)|' $(call to,lib/systemd/system/netagent.service)
	install -D -m644 etc/stock-agent.dropin $(call to,lib/systemd/system/neutron-l3-agent.service.d/netagent.conf)
	install -D -m644 etc/stock-agent.dropin $(call to,lib/systemd/system/neutron-dhcp-agent.service.d/netagent.conf)
	sed -i 's|+/usr/bin/|+$(PREFIX)/bin/|' $(call to,lib/systemd/system)/neutron-*-agent.service.d/netagent.conf
	install -D -m644 etc/60-netagent.sysctl $(call to,lib/sysctl.d/60-netagent.conf)
	$(call generate,man,share/man/man8/netagent.8)
	$(call generate,completion bash,share/bash-completion/completions/netagent)
	$(call generate,completion zsh,share/zsh/site-functions/_netagent)
	$(call generate,completion fish,share/fish/vendor_completions.d/netagent.fish)
	install -D -m644 -t $(call to,share/doc/netagent) README.md CHANGELOG.md LICENSE
	install -D -m644 -t $(call to,share/doc/netagent/docs) docs/*
	install -D -m644 -t $(call to,share/doc/netagent/examples) etc/*.ini etc/*.conf etc/*.yaml etc/netagent.default

$(NFPM):
	GOBIN=$(@D) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

package: build $(NFPM)
	rm -rf dist
	$(MAKE) install DESTDIR=dist/root PREFIX=/usr
	for format in deb rpm; do \
		GOARCH=$$($(GO) env GOARCH) PACKAGE_VERSION=$(PACKAGE_VERSION) \
			$(NFPM) package --config packaging/nfpm.yaml --packager $$format --target dist/ || exit; \
	done

test-install: package root-trixie
	LAB_SUITE=trixie $(LAB) exec test/installed.sh dist/netagent_*.deb

version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, durationcheck, errorlint, misspell, nilerr, unconvert, usestdlibvars, wastedassign]
  exclusions:
    presets: [std-error-handling]
  settings:
    # The layers of docs/architecture.md, from the top. Each rule lists what of netagent its packages may import.
    # A name allows all that begins with it, unless it ends in $.
    depguard:
      rules:
        l3:
          list-mode: lax
          files: ["**/pkg/l3/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/guest, netagent/pkg/inspect, netagent/pkg/l3, netagent/pkg/metadata, netagent/pkg/netutil, netagent/pkg/neutron, netagent/pkg/reconcile, netagent/pkg/state, netagent/pkg/stock]
          deny: &above [{pkg: netagent, desc: "it is not in a lower layer"}]
        dhcp:
          list-mode: lax
          files: ["**/pkg/dhcp/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/dhcp, netagent/pkg/guest, netagent/pkg/inspect, netagent/pkg/metadata, netagent/pkg/netutil, netagent/pkg/neutron, netagent/pkg/reconcile, netagent/pkg/state, netagent/pkg/stock]
          deny: *above
        plan:
          list-mode: lax
          files: ["**/pkg/l3/plan/**", "**/pkg/dhcp/store/**", "!$test"]
          allow: [netagent/internal/addr, netagent/pkg/guest$, netagent/pkg/l3/plan, netagent/pkg/netutil/spec, netagent/pkg/neutron$]
          deny: &impure
            - {pkg: netagent, desc: "plans and values are pure"}
            - {pkg: os, desc: "plans and values are pure"}
            - {pkg: github.com/vishvananda, desc: "plans and values are pure"}
        explain:
          list-mode: lax
          files: ["**/pkg/explain/**", "**/pkg/directory/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/directory, netagent/pkg/guest$, netagent/pkg/inspect, netagent/pkg/l3/ext$, netagent/pkg/l3/plan, netagent/pkg/netutil, netagent/pkg/neutron$]
          deny: *above
        shared:
          list-mode: lax
          files: ["**/pkg/control/**", "**/pkg/metadata/**", "**/pkg/stock/**", "**/pkg/reconcile/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/guest, netagent/pkg/inspect, netagent/pkg/netutil, netagent/pkg/neutron, netagent/pkg/state]
          deny: *above
        monitor:
          list-mode: lax
          files: ["**/pkg/guest/monitor/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/guest, netagent/pkg/inspect, netagent/pkg/netutil, netagent/pkg/neutron$]
          deny: *above
        guest:
          list-mode: lax
          files: ["**/pkg/guest/**", "!**/pkg/guest/monitor/**", "!**/pkg/guest/guesttest/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/guest, netagent/pkg/inspect, netagent/pkg/neutron$]
          deny:
            - {pkg: netagent, desc: "what reads guests' packets gets no access to the host"}
            - {pkg: os/exec, desc: "what reads guests' packets starts no program"}
        # A rule of its own, as depguard misses a denied name that is the beginning of another.
        guest-not-monitor:
          files: ["**/pkg/guest/**", "!**/pkg/guest/monitor/**", "!**/pkg/guest/guesttest/**", "!$test"]
          deny:
            - {pkg: netagent/pkg/guest/monitor, desc: "that is root's side"}
        files:
          list-mode: lax
          files: ["**/pkg/state/**", "**/pkg/inspect/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/neutron$]
          deny: *above
        rpc:
          list-mode: lax
          files: ["**/pkg/neutron/rpc/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/neutron$, netagent/pkg/rpcclient]
          deny: *above
        rpcclient:
          list-mode: lax
          files: ["**/pkg/rpcclient/**", "!$test"]
          allow: [netagent/internal]
          deny:
            - {pkg: netagent, desc: "oslo.messaging knows nothing of Neutron"}
            - {pkg: golang.org/x/sys, desc: "oslo.messaging knows nothing of Linux"}
        netutil:
          list-mode: lax
          files: ["**/pkg/netutil/**", "!$test"]
          allow: [netagent/internal, netagent/pkg/netutil]
          deny: *above
        values:
          list-mode: lax
          files: ["**/pkg/neutron/*.go", "**/pkg/netutil/spec/**", "!$test"]
          allow: [netagent/internal/addr]
          deny: *impure
        internal:
          list-mode: lax
          files: ["${base-path}/internal/**", "!$test"]
          allow: [netagent/internal]
          deny: *above

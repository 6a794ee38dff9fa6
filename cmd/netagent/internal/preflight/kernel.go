package preflight

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/bridges"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
)

// feature is something that the kernel may have been built without. Its probe runs in a throw-away namespace.
type feature struct {
	name, purpose string
	probe         func(ctx context.Context) error
}

func (n needs) features() []feature {
	features := []feature{
		{"namespace cookies", "telling a namespace from its successor (Linux 5.14)", probeCookie},
		{"IPv6", "routers and networks with IPv6", func(context.Context) error {
			_, err := os.Stat("/proc/sys/net/ipv6")
			return err
		}},
	}
	add := func(wanted bool, name, purpose string, probe func(context.Context) error) {
		if wanted {
			features = append(features, feature{name, purpose, probe})
		}
	}
	add(n.veth, "veth", "plugging ports", addLink(&netlink.Veth{LinkAttrs: named("veth0"), PeerName: "veth1"}))
	add(n.standalone, "bridge", "the networks of --topology", addLink(&netlink.Bridge{LinkAttrs: named("bridge0")}))
	add(n.standalone, "clsact and BPF filters", "keeping the host out of guests' networks", func(context.Context) error { return bridges.CanSeal() })
	add(n.dhcp, "CHECKSUM target", "DHCP replies to virtual machines",
		addRules("iptables", "mangle", "POSTROUTING -p udp --dport 68 -j CHECKSUM --checksum-fill"))
	for _, program := range []string{"iptables", "ip6tables"} {
		add(n.l3, program+" nat", "SNAT, floating IPs and metadata", addRules(program, "nat",
			"PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 9697", "POSTROUTING -m conntrack ! --ctstate DNAT -j ACCEPT"))
		add(n.l3, program+" marks", "address scopes", addRules(program, "mangle",
			"PREROUTING -m connmark ! --mark 0 -j CONNMARK --restore-mark", "PREROUTING -m mark --mark 0 -j MARK --set-mark 1"))
	}
	add(n.l3, "conntrack netlink", "ending the flows of a floating IP", func(context.Context) error {
		_, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
		return err
	})
	add(n.l3, "policy routing", "routers", func(context.Context) error {
		rule := netlink.NewRule()
		rule.Table = 16
		return netlink.RuleAdd(rule)
	})
	add(n.dvr || slices.Contains(n.extensions, "conntrack_helper"), "CT target", "DVR and conntrack_helper",
		addRules("iptables", "raw", "PREROUTING -j CT --notrack"))
	add(slices.Contains(n.extensions, "fwaas_v2_log"), "NFLOG and limit", "firewall logs", addRules("iptables", "filter", "FORWARD -m limit -j NFLOG"))
	qos := slices.Contains(n.extensions, "fip_qos") || slices.Contains(n.extensions, "gateway_ip_qos")
	add(qos, "ifb, HTB and u32", "QoS", probeShaping)
	return features
}

func named(name string) netlink.LinkAttrs {
	attributes := netlink.NewLinkAttrs()
	attributes.Name = name
	return attributes
}

func addLink(link netlink.Link) func(context.Context) error {
	return func(context.Context) error { return netlink.LinkAdd(link) }
}

func addRules(program, table string, rules ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		restore := exec.CommandContext(ctx, program+"-restore", "--noflush", "--wait")
		restore.Env = environ.Minimal()
		restore.Stdin = strings.NewReader("*" + table + "\n-A " + strings.Join(rules, "\n-A ") + "\nCOMMIT\n")
		if output, err := restore.CombinedOutput(); err != nil {
			return fmt.Errorf("%w %s", err, bytes.TrimSpace(output))
		}
		return nil
	}
}

func probeCookie(context.Context) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	_, err = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return err
}

func probeShaping(context.Context) error {
	ifb := &netlink.Ifb{LinkAttrs: named("shaper0")}
	if err := netlink.LinkAdd(ifb); err != nil {
		return fmt.Errorf("ifb: %w", err)
	}
	root, ingress := netlink.MakeHandle(1, 0), netlink.MakeHandle(0xffff, 0)
	if err := netlink.QdiscAdd(netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: ifb.Index, Handle: root, Parent: netlink.HANDLE_ROOT})); err != nil {
		return fmt.Errorf("HTB: %w", err)
	}
	if err := netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: ifb.Index, Handle: ingress, Parent: netlink.HANDLE_INGRESS}}); err != nil {
		return fmt.Errorf("ingress qdisc: %w", err)
	}
	if err := netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: ifb.Index, Parent: ingress, Priority: 1, Protocol: unix.ETH_P_IP},
		Actions:     []netlink.Action{netlink.NewMirredAction(ifb.Index)},
	}); err != nil {
		return fmt.Errorf("u32 with mirred: %w", err)
	}
	return nil
}

// checkKernel probes in a namespace that has no name, and so cannot be left behind.
func checkKernel(ctx context.Context, features []feature) (results []Result) {
	err := namespace.DoInScratch(func() error {
		for _, f := range features {
			results = append(results, outcome("kernel", f.name, f.purpose, f.probe(ctx)))
		}
		return nil
	})
	return slices.Insert(results, 0, outcome("kernel", "network namespaces", "everything; run as root, or with capabilities", err))
}

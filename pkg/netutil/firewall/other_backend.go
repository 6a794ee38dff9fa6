package firewall

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// The kernel runs the rules of both back ends, and each set of programs shows only its own. A stock agent in a
// container, or on a host whose default has changed, can have left its rules in the one that we do not write.

// other returns the programs of the other back end, which the host may lack.
func (t iptablesTools) other() iptablesTools {
	if t.nftables {
		return iptablesTools{variant: "-legacy"}
	}
	return iptablesTools{variant: "-nft", nftables: true}
}

// familiesUnder tells, without running a program, which families may have chains under the prefix.
func (t iptablesTools) familiesUnder(ns spec.Namespace, prefix string) (found [2]bool, err error) {
	if !t.nftables {
		err := visitLegacyTables(ns, func(family int, entries []byte) {
			found[family] = found[family] || bytes.Contains(entries, []byte(prefix+"-"))
		})
		return found, err
	}
	socket, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return found, err
	}
	defer socket.Close()
	chains, err := namespace.WholeDump(func() ([][]byte, error) {
		request := socket.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, unix.NFPROTO_UNSPEC)
		return request.Execute(unix.NETLINK_NETFILTER, 0)
	})
	for _, chain := range chains {
		name := unix.ByteSliceToString(nlattr.Find(chain[nl.SizeofNfgenmsg:], unix.NFTA_CHAIN_NAME))
		family := slices.Index([]byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}, chain[0])
		if family >= 0 && ownsChain(prefix, name) {
			found[family] = true
		}
	}
	if errors.Is(err, unix.EINVAL) { // a kernel without nftables
		return found, nil
	}
	return found, err
}

// rulesUnder reads the families that have chains under the prefix. The others are nil.
func (t iptablesTools) rulesUnder(ctx context.Context, ns spec.Namespace, prefix string) (families [2]ruleset, err error) {
	found, err := t.familiesUnder(ns, prefix)
	if err != nil {
		return families, namespace.IgnoreMissing(err)
	}
	for i := range families {
		if !found[i] {
			continue
		}
		families[i], err = t.save(ctx, ns, i == 1)
		if err != nil {
			return families, fmt.Errorf("%s%s has chains under %s: %w", iptablesName(i == 1), t.variant, prefix, err)
		}
	}
	return families, nil
}

// clearOtherBackEnd removes the chains under our prefix from there. Our own rules must stand by then. A failure stops
// nothing else, since the namespace is no worse off than before.
func (p *pass) clearOtherBackEnd(ctx context.Context) {
	other := p.tools.other()
	families, err := other.rulesUnder(ctx, p.ns, p.prefix)
	for family, found := range families {
		if found != nil {
			err = errors.Join(err, p.clearFamily(ctx, other, family == 1, found))
		}
	}
	if err != nil {
		err = fmt.Errorf("clear the other iptables back end in %s: %w", p.ns, err)
		p.errs = append(p.errs, &spec.ItemError{Kind: spec.KindFirewall, Err: err})
	}
}

func (p *pass) clearFamily(ctx context.Context, other iptablesTools, ipv6 bool, found ruleset) error {
	var edit rulesetEdit
	// Backwards, so that no filter outlives the marks that it looks for.
	for _, name := range slices.Backward(tableOrder) {
		edit.addTable(p.prefix, iptablesName(ipv6)+other.variant, name, found[name], nil)
	}
	edit.addTable(holdPrefix, iptablesName(ipv6)+other.variant, spec.Filter, edit.result[spec.Filter], nil)
	if p.write && edit.commits > 0 {
		translating := translatingRules(p.prefix, found)
		p.journal.noteRules(translating)
		p.lost = append(p.lost, translating...)
		if err := other.restore(ctx, entering(p.ns), ipv6, edit.script); err != nil {
			return err
		}
	}
	p.changes = append(p.changes, edit.changes...)
	return nil
}

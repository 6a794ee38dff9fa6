package netutil

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/wait"
)

// legacyPollInterval passes between two looks at the tables of iptables-legacy, which send no notice.
const legacyPollInterval = 3500 * time.Millisecond

// commitFilter drops in the kernel all of nftables' notices but the one that ends a commit.
func commitFilter() []bpf.Instruction {
	return []bpf.Instruction{
		bpf.LoadAbsolute{Off: typeOffset, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: asLoaded(unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWGEN), SkipTrue: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: ^uint32(0)},
	}
}

// followCommits hears of each commit to nftables, in any namespace and by anyone.
func (h *Host) followCommits(ctx context.Context) error {
	conn, err := openNotices(unix.NETLINK_NETFILTER, commitFilter(), unix.NFNLGRP_NFTABLES)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil // a kernel without nfnetlink has no nftables either
	} else if err != nil {
		return fmt.Errorf("listen for nftables' notices: %w", err)
	}
	return readNotices(ctx, conn, h.watcher.markFirewallsDue, func(id int, _ []byte) { h.watcher.noticeCommit(id) })
}

// pollLegacyTables sleeps for good on a host that writes no legacy rules.
func (h *Host) pollLegacyTables(ctx context.Context) {
	select {
	case <-ctx.Done():
		return
	case <-h.firewall.UsesLegacy():
	}
	poll := time.NewTicker(legacyPollInterval)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
		}
		for _, rec := range h.watcher.records() {
			if ctx.Err() == nil && h.firewall.LegacyTablesMoved(rec.name) {
				h.watcher.update(rec.name, h.watcher.markFirewallDue)
				h.checkFirewall(ctx, rec) // the change has had its time to settle
			}
		}
	}
}

// watchFirewallDrift has a goroutine to itself, so that an open firewall waits for no comparison of routes.
func (h *Host) watchFirewallDrift(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-h.watcher.wakeFirewall:
		}
		wait.For(ctx, settleTime)
		for _, rec := range h.watcher.records() {
			h.checkFirewall(ctx, rec)
		}
	}
}

func (h *Host) checkFirewall(ctx context.Context, rec *record) {
	drifted := h.watcher.takeFirewallDue(rec)
	if drifted == nil {
		return
	}
	defer rec.mu.Unlock()
	panics.Log("looking at the firewall of "+string(rec.name), func() {
		if rec.hasFirewall && h.firewall.Changed(ctx, rec.name) && ctx.Err() == nil {
			rec.patchable = false
			drifted()
		}
	})
}

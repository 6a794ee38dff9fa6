package netutil

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/netutil/bridges"
)

// A look at the bridges lists every link of the host, and each port that is plugged asks for one. The rest after it keeps
// the start of many networks linear, and is some milliseconds with few.
const (
	restPerLook = 20
	longestRest = 5 * time.Second
)

// Bridges is the host's own side of the networks. It is nil under other drivers than OwnBridges.
func (h *Host) Bridges() *bridges.Keeper { return h.bridges }

// markPortsMoved also reaches a namespace whose first Apply is under way, and has seen the former places.
func (h *Host) markPortsMoved() {
	for _, rec := range h.watcher.records() {
		h.watcher.markNamespaceDirty(rec.name)
	}
}

// RepairBridges reconciles the Bridges after each change to the host's own namespace, until the context ends.
func (h *Host) RepairBridges(ctx context.Context) error {
	wake, committed := make(chan struct{}, 1), make(chan struct{}, 1)
	group, running := errgroup.WithContext(ctx)
	follow := func(protocol int, filter []bpf.Instruction, changed func(), groups ...int) {
		group.Go(func() error {
			return panics.Catch(func() error { return followHost(running, protocol, filter, changed, groups) })
		})
	}
	follow(unix.NETLINK_ROUTE, trafficFilter(), func() { wait.Signal(wake) },
		unix.RTNLGRP_LINK, unix.RTNLGRP_TC, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_IFADDR)
	follow(unix.NETLINK_NETFILTER, commitFilter(), func() {
		h.bridges.DoubtFirewall()
		wait.Signal(committed)
		wait.Signal(wake)
	}, unix.NFNLGRP_NFTABLES)

	sweep := time.NewTicker(h.sweepInterval)
	defer sweep.Stop()
	for {
		select {
		case <-running.Done():
			if err := group.Wait(); ctx.Err() == nil {
				return err
			}
			return nil
		case <-sweep.C:
		case <-wake:
			wait.For(running, settleTime)
		}
		if running.Err() == nil {
			began := time.Now()
			panics.Log("looking at the bridges", func() { h.bridges.Reconcile(running) })
			select {
			case <-running.Done():
			case <-committed: // rules that keep guests out may be gone
			case <-time.After(min(restPerLook*time.Since(began), longestRest)):
			}
		}
	}
}

func followHost(ctx context.Context, protocol int, filter []bpf.Instruction, changed func(), groups []int) error {
	conn, err := openNotices(protocol, filter, groups...)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil // a kernel without nfnetlink has no nftables either
	} else if err != nil {
		return fmt.Errorf("listen for the host's notices: %w", err)
	}
	// Should this fail, the other namespaces' notices only cost a look each.
	_ = conn.SetsockoptInt(unix.SOL_NETLINK, unix.NETLINK_LISTEN_ALL_NSID, 0)
	return readNotices(ctx, conn, changed, func(int, []byte) { changed() })
}

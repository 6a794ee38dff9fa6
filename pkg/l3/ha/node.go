package ha

import (
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
	"netagent/pkg/stock"
)

// Node is what a host's HA routers share, above all whether the host is drained. It may be used from any goroutine.
type Node struct {
	Options Options
	Server  neutron.L3Server
	Host    *netutil.Host
	Store   *state.Store
	Logger  *slog.Logger
	// Loop applies a router again when its state changes, or a daemon ends.
	Loop *reconcile.Loop

	mu sync.Mutex
	// noPeer is nil unless the host is drained. It holds the routers that go on running here, as no peer took them.
	noPeer map[neutron.ID]bool
	// saving keeps an older list from being written over a newer one.
	saving sync.Mutex
	// leaving is set once the host stays out of elections only until this process ends.
	leaving atomic.Bool
}

// Drain keeps the host out of elections. Each of these routers stays until its hand-over, also if this process ends
// meanwhile.
func (n *Node) Drain(routers []neutron.ID) {
	if n.setDrained(routers) {
		_ = n.Save() // a failing disk is a reason to drain, and the caller's last save reports it
	}
}

// Leave is Drain for the rest of this process's life. What was saved of an operator's drain stays as it is.
func (n *Node) Leave(routers []neutron.ID) {
	n.saving.Lock()
	defer n.saving.Unlock()
	n.leaving.Store(true)
	n.setDrained(routers)
}

func (n *Node) setDrained(noPeer []neutron.ID) (changed bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.noPeer != nil {
		return false
	}
	n.noPeer = map[neutron.ID]bool{}
	for _, id := range noPeer {
		n.noPeer[id] = true
	}
	return true
}

// Undrain lets the host take part in elections again.
func (n *Node) Undrain() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.noPeer = nil
}

// SetNoPeer says whether a router must go on running on the drained host, and reports whether that is news.
func (n *Node) SetNoPeer(id neutron.ID, noPeer bool) (changed bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.noPeer == nil || n.noPeer[id] == noPeer {
		return false
	}
	if noPeer {
		n.noPeer[id] = true
	} else {
		delete(n.noPeer, id)
	}
	return true
}

// staysOut reports whether a router is to take no part in elections here.
func (n *Node) staysOut(id neutron.ID) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.noPeer != nil && !n.noPeer[id]
}

// Drained reports whether the host is drained, and lists the routers that no peer has taken.
func (n *Node) Drained() (noPeer []neutron.ID, drained bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.noPeer)), n.noPeer != nil
}

// drainedFile exists while the host is drained, and lists the routers with no peer. Unlike saved state, it outlives
// a reboot.
func (n *Node) drainedFile() string { return n.Store.Path("netagent", "drained") }

// Load reads whether the host is drained.
func (n *Node) Load() {
	text, err := n.Store.ReadFile(n.drainedFile())
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	if err != nil {
		// To stay out could leave a router with no host.
		n.Logger.Error("cannot tell whether this host is drained, so it takes part in elections", "error", err)
		return
	}
	if n.stockAgentRanSinceDrain() {
		n.Logger.Info("this host is no longer drained, since a stock agent has run its HA routers meanwhile")
		_ = n.Save() // the next start would judge the same
		return
	}
	var noPeer []neutron.ID
	for word := range strings.FieldsSeq(string(text)) {
		if id, err := neutron.ParseID(word); err == nil {
			noPeer = append(noPeer, id)
		}
	}
	n.setDrained(noPeer)
	n.Logger.Warn("this host is drained: its HA routers stay out of elections until `netagent undrain`", "except", noPeer)
}

// stockAgentRanSinceDrain goes by the socket that a stock agent makes anew at each start.
func (n *Node) stockAgentRanSinceDrain() bool {
	drain, drainErr := os.Lstat(n.drainedFile())
	start, startErr := os.Lstat(n.Store.Path(stock.L3AgentSocket))
	return drainErr == nil && startErr == nil && start.ModTime().After(drain.ModTime())
}

// Save writes whether the host is drained.
func (n *Node) Save() error {
	n.saving.Lock()
	defer n.saving.Unlock()
	if n.leaving.Load() {
		return nil
	}
	noPeer, drained := n.Drained()
	if !drained {
		return n.Store.RemoveAll(n.drainedFile())
	}
	var text []byte
	for _, id := range noPeer {
		text = append(text, id+"\n"...)
	}
	return n.Store.WriteFile(n.drainedFile(), text, 0o644)
}

// Diff lists where a router's daemons differ from its plan.
func (n *Node) Diff(id neutron.ID, vrrp *plan.VRRP) ([]spec.Change, error) {
	if n.staysOut(id) {
		return nil, nil
	}
	return newInstance(n, id, nil).Differences(vrrp)
}

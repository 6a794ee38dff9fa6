package reconcile

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	// namesInterval merges a burst of changes into one call and one write.
	namesInterval = 500 * time.Millisecond
	namesAtOnce   = 200
)

// Names holds what people call the host's routers and networks. Roles tell it what they serve, and it asks the server
// for networks' names in the background, so that no guest waits for one. It may be used from any goroutine, and its
// lock is held across no other call. A nil Names knows nothing.
type Names struct {
	wake chan struct{}

	mu     sync.Mutex
	labels map[neutron.ID]inspect.Label
	// networksOf are each router's networks.
	networksOf map[neutron.ID][]neutron.ID
	// asked has the networks that were wanted since the last full sync. The value is false until the server answers.
	asked map[neutron.ID]bool
}

// NewNames returns an empty table.
func NewNames() *Names {
	return &Names{
		wake: make(chan struct{}, 1), labels: map[neutron.ID]inspect.Label{},
		networksOf: map[neutron.ID][]neutron.ID{}, asked: map[neutron.ID]bool{},
	}
}

// Of returns a router's or network's label, which is empty if none is known.
func (n *Names) Of(id neutron.ID) inspect.Label {
	if n == nil {
		return inspect.Label{}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.labels[id]
}

// NoteRouter takes a router that is served here.
func (n *Names) NoteRouter(router *neutron.Router) {
	if n == nil {
		return
	}
	var networks []neutron.ID
	for _, port := range router.Ports() {
		networks = append(networks, port.NetworkID)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.set(router.ID, inspect.NewLabel(router.Name, router.ProjectID))
	if !slices.Equal(n.networksOf[router.ID], networks) {
		n.networksOf[router.ID] = networks
		wait.Signal(n.wake)
	}
	for _, id := range networks {
		n.want(id)
	}
}

// NoteNetwork takes a network that is served here.
func (n *Names) NoteNetwork(network *neutron.Network) {
	if n == nil {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, known := n.labels[network.ID]; !known {
		n.set(network.ID, inspect.NewLabel(network.Name, network.ProjectID))
	}
	n.want(network.ID)
}

// NoteRemoval says that something is leaving the host. Its name stays for a moment, for the last lines of the log.
func (n *Names) NoteRemoval() {
	if n != nil {
		wait.Signal(n.wake)
	}
}

// Notify takes the notices that may mean a network's new name.
func (n *Names) Notify(notice neutron.Notice) {
	var changed neutron.ID
	switch notice := notice.(type) {
	case neutron.NetworkChanged:
		changed = notice.ID
	case neutron.NetworkTouched:
		changed = notice.ID
	case neutron.ResyncNeeded:
	default:
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if changed == "" {
		clear(n.asked)
	} else if _, served := n.asked[changed]; served {
		delete(n.asked, changed)
		n.want(changed)
	}
}

func (n *Names) set(id neutron.ID, label inspect.Label) {
	if n.labels[id] != label {
		n.labels[id] = label
		wait.Signal(n.wake)
	}
}

func (n *Names) want(network neutron.ID) {
	if _, asked := n.asked[network]; !asked {
		n.asked[network] = false
		wait.Signal(n.wake)
	}
}

// savedNames is the file's format. See docs/json.md.
type savedNames struct {
	Format int                          `json:"format"`
	Names  map[neutron.ID]inspect.Label `json:"names"`
}

// NameKeeper fills a Names from the server, and keeps it through a restart.
type NameKeeper struct {
	Names  *Names
	Server neutron.DirectoryServer
	Store  *state.Store
	Path   string
	Logger *slog.Logger
	// Served lists the routers and networks that the roles have.
	Served func() []neutron.ID

	written map[neutron.ID]inspect.Label
}

// Load comes before the roles run. Without a usable file, names come with the server's next answers.
func (k *NameKeeper) Load() {
	var saved savedNames
	text, err := k.Store.ReadFile(k.Path)
	if err != nil || json.Unmarshal(text, &saved) != nil || saved.Format != state.Format {
		return
	}
	k.written = saved.Names
	k.Names.mu.Lock()
	defer k.Names.mu.Unlock()
	for id, label := range saved.Names {
		k.Names.labels[id] = inspect.NewLabel(label.Name, label.ProjectID)
	}
}

// Run works after each change until ctx ends, and saves once more then.
func (k *NameKeeper) Run(ctx context.Context) {
	defer k.save()
	backoff := retry.Backoff{First: time.Second, Max: 5 * time.Minute}
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.Names.wake:
		}
		wait.For(ctx, namesInterval)
		if ctx.Err() != nil {
			return
		}
		k.Names.keepOnly(k.Served())
		err := k.ask(ctx)
		k.save()
		if err == nil || errors.Is(err, neutron.ErrUnsupported) {
			backoff.Reset()
			continue
		}
		k.Logger.Debug("networks' names are not known yet", "error", err)
		backoff.Wait(ctx)
		wait.Signal(k.Names.wake)
	}
}

// keepOnly also keeps the networks of the routers.
func (n *Names) keepOnly(served []neutron.ID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	kept := map[neutron.ID]bool{}
	for _, id := range served {
		kept[id] = true
		for _, network := range n.networksOf[id] {
			kept[network] = true
		}
	}
	maps.DeleteFunc(n.labels, func(id neutron.ID, _ inspect.Label) bool { return !kept[id] })
	maps.DeleteFunc(n.networksOf, func(id neutron.ID, _ []neutron.ID) bool { return !kept[id] })
	maps.DeleteFunc(n.asked, func(id neutron.ID, _ bool) bool { return !kept[id] })
}

func (k *NameKeeper) ask(ctx context.Context) error {
	wanted := k.Names.takeWanted()
	for len(wanted) > 0 {
		some := wanted[:min(len(wanted), namesAtOnce)]
		networks, err := k.Server.NetworkNames(ctx, some)
		if err != nil {
			k.Names.putBack(wanted)
			return err
		}
		k.Names.answered(networks)
		wanted = wanted[len(some):]
	}
	return nil
}

// takeWanted counts the networks as answered from now on, so that a notice during the call has one asked for again.
func (n *Names) takeWanted() (wanted []neutron.ID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for id, answered := range n.asked {
		if !answered {
			wanted = append(wanted, id)
			n.asked[id] = true
		}
	}
	return wanted
}

func (n *Names) putBack(wanted []neutron.ID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, id := range wanted {
		n.asked[id] = false
	}
}

func (n *Names) answered(networks []neutron.Network) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, network := range networks {
		n.labels[network.ID] = inspect.NewLabel(network.Name, network.ProjectID)
	}
}

// save leaves a failure to the store, which tells of its disk.
func (k *NameKeeper) save() {
	k.Names.mu.Lock()
	labels := maps.Clone(k.Names.labels)
	k.Names.mu.Unlock()
	if maps.Equal(labels, k.written) {
		return
	}
	text, err := json.Marshal(savedNames{state.Format, labels})
	if err == nil && k.Store.WriteFile(k.Path, append(text, '\n'), 0o600) == nil {
		k.written = labels
	}
}

// Package standalone stands in for neutron-server: it answers the agents from a YAML file in Neutron's own words.
package standalone

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"sync"

	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Options configure a Server.
type Options struct {
	Path string
	// DNSDomain is dns_domain, which follows each port's dns_name.
	DNSDomain string
	// Store keeps the chosen addresses over a restart. Without it they follow from the file alone.
	Store  *state.Store
	Logger *slog.Logger
}

// Server implements neutron.L3Server, neutron.DHCPServer and neutron.MetadataServer. It is safe for concurrent use.
type Server struct {
	options  Options
	reloadMu sync.Mutex
	// unsaved is true while the chosen addresses could not be written. It is guarded by reloadMu.
	unsaved bool

	mu       sync.RWMutex
	topology *topology
	// claims holds the device_id with which an agent claimed each network's DHCP port.
	claims   map[neutron.ID]string
	statuses map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus
}

// NetworkWiring is what a user must know to join guests and an uplink to a network.
type NetworkWiring struct {
	Name   string
	ID     neutron.ID
	Bridge string
	Ports  []PortWiring
}

// PortWiring is a port as it came out. One that the file only implies has the name of its network, router or
// floating IP.
type PortWiring struct {
	Name      string
	Owner     string
	MAC       neutron.MAC
	Addresses []netip.Addr
}

// Open loads the file. A fault in its content is an *Error.
func Open(options Options) (*Server, error) {
	s := &Server{options: options, claims: map[neutron.ID]string{}, statuses: map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus{}}
	s.topology = &topology{chosen: s.loadChoices()}
	if _, err := s.Reload(); err != nil {
		return nil, err
	}
	return s, nil
}

// Reload reads the file again, and returns the notices for what changed. After an error, nothing has.
func (s *Server) Reload() ([]neutron.Notice, error) {
	s.reloadMu.Lock()
	defer s.reloadMu.Unlock()
	text, err := readBounded(s.options.Path)
	if err != nil {
		return nil, fmt.Errorf("read the topology: %w", err)
	}
	former := s.current()
	next, fault := build(text, s.options.DNSDomain, former.chosen)
	if fault != nil {
		fault.File = s.options.Path
		return nil, fault
	}
	s.saveChoices(former.chosen, next.chosen)
	for _, network := range next.wiring {
		if former.networks[network.ID] == nil {
			s.options.Logger.Info("topology has a network", "name", network.Name, "network", network.ID, "bridge", network.Bridge)
		}
	}

	s.mu.Lock()
	s.topology = next
	maps.DeleteFunc(s.claims, func(network neutron.ID, _ string) bool { return next.networks[network] == nil })
	maps.DeleteFunc(s.statuses, func(router neutron.ID, _ map[neutron.ID]neutron.FloatingIPStatus) bool {
		return next.routers[router] == nil
	})
	s.mu.Unlock()
	return append(networkNotices(former, next), routerNotices(former, next)...), nil
}

// Wiring lists the networks in the file's order. The caller must not change the result.
func (s *Server) Wiring() []NetworkWiring { return s.current().wiring }

func (s *Server) current() *topology {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.topology
}

func readBounded(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileBytes+1))
}

// savedChoices is a file of its own, since it must outlast a reboot and saved state must not.
type savedChoices struct {
	Format    int     `json:"format"`
	Addresses choices `json:"addresses"`
}

const choicesFormat = 1

func (s *Server) choicesPath() string {
	return s.options.Store.Path("netagent", "topology-addresses.json")
}

func (s *Server) loadChoices() choices {
	if s.options.Store == nil {
		return nil
	}
	var saved savedChoices
	text, err := os.ReadFile(s.choicesPath())
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err == nil && saved.Format != choicesFormat {
		err = fmt.Errorf("it has format %d, not %d", saved.Format, choicesFormat)
	}
	if err == nil {
		return saved.Addresses
	}
	if !errors.Is(err, fs.ErrNotExist) {
		s.options.Logger.Warn("addresses are chosen afresh, as their record cannot be read", "file", s.choicesPath(), "error", err)
	}
	return nil
}

func (s *Server) saveChoices(former, next choices) {
	for key, address := range next {
		if before, known := former[key]; known && before != address {
			s.options.Logger.Warn("a port is renumbered, as the file now uses or excludes its address", "from", before, "to", address)
		}
	}
	if s.options.Store == nil || !s.unsaved && maps.Equal(former, next) {
		return
	}
	text, err := json.Marshal(savedChoices{choicesFormat, next})
	if err == nil {
		err = s.options.Store.WriteFile(s.choicesPath(), append(text, '\n'), 0o600)
	}
	s.unsaved = err != nil
	if s.unsaved {
		s.options.Logger.Warn("the chosen addresses are not recorded; a restart may change some", "error", err)
	}
}

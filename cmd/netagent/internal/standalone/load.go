// Package standalone stands in for neutron-server: it answers the agents from a YAML file in Neutron's own words.
package standalone

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/retry"
	"netagent/pkg/dhcp"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Options configure a Server.
type Options struct {
	Path string
	// DNSDomain is dns_domain, which follows each port's dns_name.
	DNSDomain string
	// Dnsmasq is set if that is the dhcp_driver.
	Dnsmasq bool
	// ServesDHCP makes this server the one that keeps the leases. LeaseDuration is negative for leases without end.
	ServesDHCP    bool
	LeaseDuration time.Duration
	// Store keeps the records over a restart. Without it all follows from the file alone.
	Store  *state.Store
	Logger *slog.Logger
	// Claims knows which addresses other machines hold. Without it none is asked for.
	Claims *bridges.Claims
}

// OptionsOf returns all but the Store, the Logger and the Claims.
func OptionsOf(loaded *config.Config, path string) Options {
	networks := loaded.Of(config.DHCP)
	return Options{
		Path: path, DNSDomain: loaded.Leases().Domain, LeaseDuration: loaded.Leases().LeaseDuration,
		ServesDHCP: networks != nil, Dnsmasq: networks != nil && networks.DHCP.Driver == dhcp.Dnsmasq,
	}
}

// Server implements neutron.L3Server, neutron.DHCPServer and neutron.MetadataServer. It is safe for concurrent use.
type Server struct {
	options  Options
	reloadMu sync.Mutex
	// unsaved is true while the chosen addresses could not be written. It is guarded by reloadMu.
	unsaved bool
	// text is what was last accepted. It is guarded by reloadMu.
	text []byte

	// leaseMu comes after reloadMu, and before mu.
	leaseMu    sync.Mutex
	ledgers    map[neutron.ID]*ledger
	leaseFault retry.Fault

	mu       sync.RWMutex
	topology *topology
	source   Source
	// claims holds the device_id with which an agent claimed each network's DHCP port.
	claims   map[neutron.ID]string
	statuses map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus
}

// NetworkWiring is what a user must know to join guests and an uplink to a network.
type NetworkWiring struct {
	Name   string
	ID     neutron.ID
	Bridge string
	Host   bridges.Network
	Ports  []PortWiring
}

// PortWiring is a port as it came out. One that the file only implies has the name of its network, router or
// floating IP.
type PortWiring struct {
	Name      string
	Owner     string
	MAC       neutron.MAC
	Addresses []netip.Addr
	// chosen are the places of the addresses that the file leaves out.
	chosen []int
}

func newServer(options Options) (_ *Server, recordErr error) {
	s := &Server{options: options, claims: map[neutron.ID]string{}, statuses: map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus{}}
	s.ledgers = map[neutron.ID]*ledger{}
	s.leaseFault = retry.Fault{Log: options.Logger, Begins: "the leases are not recorded; a restart may lose some", Ends: "the leases are recorded again"}
	var saved savedChoices
	recordErr = readRecord(options.Store, choicesFile, &saved)
	s.topology = &topology{chosen: saved.Addresses}
	return s, recordErr
}

// Open loads the file, or if that is refused, the copy of it that was last accepted: see Source. Without a copy it
// fails, and a fault in the file's content is an *Error.
func Open(options Options) (*Server, error) {
	s, err := newServer(options)
	if err != nil {
		options.Logger.Warn("addresses are chosen afresh, as their record cannot be read", "error", err)
	}
	if options.ServesDHCP {
		s.loadLeases()
	}
	_, refusal := s.Reload()
	if refusal == nil {
		return s, nil
	} else if options.Store == nil {
		return nil, refusal
	}
	saved, record, err := s.buildLastGood()
	if err != nil {
		return nil, fmt.Errorf("%w; the last good copy cannot be used: %w", refusal, err)
	} else if saved == nil {
		return nil, refusal
	}
	options.Logger.Error("the topology file is refused; its last good copy is served until it is mended and reloaded", "error", refusal, "copy_of", record.LoadedAt)
	s.adopt(record.Text, saved, Source{LoadedAt: record.LoadedAt, Refusal: refusal, FromCopy: true})
	return s, nil
}

// Check returns what a daemon with these options would make of the file, and writes nothing. If this user may not read
// that daemon's record, it leaves the chosen addresses invalid, and says why.
func Check(options Options) (_ []NetworkWiring, withheld, _ error) {
	s, recordErr := newServer(options)
	_, built, err := s.read()
	if err != nil {
		return nil, nil, err
	}
	// Of any other record that cannot be read, the daemon makes no use either.
	if !errors.Is(recordErr, fs.ErrPermission) || len(built.chosen) == 0 {
		return built.wiring, nil, nil
	}
	for _, network := range built.wiring {
		for _, port := range network.Ports {
			for _, at := range port.chosen {
				port.Addresses[at] = netip.Addr{}
			}
		}
	}
	return built.wiring, recordErr, nil
}

// Reload reads the file again, and returns the notices for what changed. After an error, nothing has.
func (s *Server) Reload() ([]neutron.Notice, error) {
	s.reloadMu.Lock()
	defer s.reloadMu.Unlock()
	text, next, err := s.read()
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.source.Refusal = err
		return nil, err
	}
	s.saveLastGood(text, next)
	return s.adopt(text, next, Source{LoadedAt: time.Now()}), nil
}

// Rebuild is Reload for the text that was last accepted, whatever the file holds now.
func (s *Server) Rebuild() ([]neutron.Notice, error) {
	s.reloadMu.Lock()
	defer s.reloadMu.Unlock()
	next, fault := s.build(s.text, includeFrom(s.current().included))
	if fault != nil {
		fault.File = s.options.Path
		return nil, fault
	}
	return s.adopt(s.text, next, s.Source()), nil
}

func includeFrom[T string | []byte](contents map[string]T) includer {
	return func(name string) ([]byte, error) {
		if content, found := contents[name]; found {
			return []byte(content), nil
		}
		return nil, fs.ErrNotExist
	}
}

func (s *Server) read() ([]byte, *topology, error) {
	text, err := readBounded(s.options.Path)
	if err != nil {
		return nil, nil, fmt.Errorf("read the topology: %w", err)
	}
	built, fault := s.build(text, s.include)
	if fault != nil {
		fault.File = s.options.Path
		return nil, nil, fault
	}
	return text, built, nil
}

func (s *Server) build(text []byte, include includer) (*topology, *Error) {
	return s.buildAroundHeld(text, surroundings{dnsDomain: s.options.DNSDomain, former: s.current().chosen, include: include, dnsmasq: s.options.Dnsmasq})
}

func (s *Server) adopt(text []byte, next *topology, source Source) []neutron.Notice {
	s.text = text
	next = s.addLeases(next)
	former := s.current()
	s.saveChoices(former.chosen, next.chosen)
	for _, network := range next.wiring {
		if former.networks[network.ID] == nil {
			s.options.Logger.Info("topology has a network", "name", network.Name, "network", network.ID, "bridge", network.Bridge)
		}
	}

	s.mu.Lock()
	s.topology, s.source = next, source
	maps.DeleteFunc(s.claims, func(network neutron.ID, _ string) bool { return next.networks[network] == nil })
	maps.DeleteFunc(s.statuses, func(router neutron.ID, _ map[neutron.ID]neutron.FloatingIPStatus) bool {
		return next.routers[router] == nil
	})
	s.mu.Unlock()
	return append(networkNotices(former, next), routerNotices(former, next)...)
}

// Source tells where what is served has come from.
type Source struct {
	LoadedAt time.Time
	// Refusal is why the file, when it was last read, was not taken.
	Refusal error
	// FromCopy is set while no file has been taken since the start.
	FromCopy bool
}

// Source may be called at any time.
func (s *Server) Source() Source {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.source
}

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

// include reads a file whose name is absolute, or relative to the topology's folder.
func (s *Server) include(name string) ([]byte, error) {
	if !filepath.IsAbs(name) {
		name = filepath.Join(filepath.Dir(s.options.Path), name)
	}
	content, _, err := readRegular(name, maxUserData, 0)
	return content, err
}

type savedChoices struct {
	versioned
	Addresses choices `json:"addresses"`
}

func (s *Server) saveChoices(former, next choices) {
	for key, address := range next {
		if before, known := former[key]; known && before != address {
			s.options.Logger.Warn("a port is renumbered, as the file now uses or excludes its address, or another machine holds it", "from", before, "to", address)
		}
	}
	if !s.unsaved && maps.Equal(former, next) {
		return
	}
	err := writeRecord(s.options.Store, choicesFile, savedChoices{versioned{recordFormat}, next})
	s.unsaved = err != nil
	if s.unsaved {
		s.options.Logger.Warn("the chosen addresses are not recorded; a restart may change some", "error", err)
	}
}

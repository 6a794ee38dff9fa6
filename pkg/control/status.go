// Package control is both ends of the daemon's control socket: HTTP and JSON over a unix socket, for root and the
// daemon's user.
package control

import (
	"fmt"
	"time"

	"netagent/pkg/inspect"
)

// Status is all that `netagent status` prints.
type Status struct {
	Version   string    `json:"version"`
	Host      string    `json:"host"`
	PID       int       `json:"pid"`
	StartedAt time.Time `json:"started_at"`
	// HostDoubt says why the host name is not trusted. Nothing is changed meanwhile.
	HostDoubt string `json:"host_doubt,omitempty"`
	// StateError says why files under state_path cannot be written.
	StateError string `json:"state_error,omitempty"`
	// One of Broker and Topology is set.
	Broker        *Broker               `json:"broker,omitempty"`
	Topology      *Topology             `json:"topology,omitempty"`
	Roles         []inspect.RoleStatus  `json:"roles"`
	GuestServices inspect.GuestServices `json:"guest_services"`
	// Metadata counts the requests to the metadata listeners, which run with or without the role.
	Metadata          []inspect.Outcome  `json:"metadata_outcomes,omitempty"`
	MetadataOverloads []inspect.Overload `json:"metadata_overloads,omitempty"`
	// Health is set by Examine.
	Health []inspect.Check `json:"health,omitempty"`
}

// Broker is the state of the way to neutron-server.
type Broker struct {
	Connected bool      `json:"connected"`
	Address   string    `json:"address,omitempty"`
	Since     time.Time `json:"since,omitzero"`
	// Error says why the broker is not connected, or not usable.
	Error string `json:"error,omitempty"`
	// ServerError says why neutron-server has not accepted the latest state report.
	ServerError string `json:"server_error,omitempty"`
	// MissingListeners says why each queue that is not consumed cannot be. Calls work all the same.
	MissingListeners []string `json:"missing_listeners,omitempty"`
	Connections      uint64   `json:"connections"`
	BadMessages      uint64   `json:"bad_messages"`
}

// Topology is the file that stands in for the server.
type Topology struct {
	File     string    `json:"file"`
	LoadedAt time.Time `json:"loaded_at"`
	// Error says why the last reload was refused.
	Error string `json:"error,omitempty"`
	// FromCopy is set while the last good copy is served, as the file has been refused since the start.
	FromCopy bool `json:"from_copy,omitempty"`
	// FullPools has a sentence for each dynamic pool that has lately turned a machine away.
	FullPools []string `json:"full_pools,omitempty"`
	// HostProblems are bridges, uplinks and addresses that cannot be used as the file says.
	HostProblems []string `json:"host_problems,omitempty"`
	// StatePath holds the records of addresses and leases.
	StatePath string `json:"state_path,omitempty"`
}

// sourceFault returns what keeps news from reaching this host.
func (s Status) sourceFault() (finding inspect.Finding, faulty bool) {
	switch {
	case s.Broker != nil && s.Broker.Error != "":
		finding = inspect.Finding{Kind: "broker", Text: s.Broker.Error}
	case s.Broker != nil && s.Broker.ServerError != "":
		finding = inspect.Finding{Kind: "server", Text: "neutron-server does not accept state reports: " + s.Broker.ServerError}
	case s.Topology != nil && s.Topology.Error != "":
		finding = inspect.Finding{Kind: "topology", Text: "the topology file was refused: " + s.Topology.Error}
		if s.Topology.FromCopy {
			finding.Text += "; netagent has started on its last good copy"
		}
	}
	return finding, finding.Text != ""
}

// Unhealthy returns the reasons why only a restart would help.
func (s Status) Unhealthy() (reasons []string) {
	for _, role := range s.Roles {
		for _, id := range role.Stuck {
			reasons = append(reasons, fmt.Sprintf("%s: the work on %s is stuck", role.Role, id))
		}
	}
	return reasons
}

// Unready returns the reasons why the host does not follow the server. One failing resource is not among them.
func (s Status) Unready() []string {
	reasons := s.Unhealthy()
	if s.HostDoubt != "" {
		reasons = append(reasons, s.HostDoubt)
	}
	if fault, faulty := s.sourceFault(); faulty {
		reasons = append(reasons, fault.Text)
	}
	if s.GuestServices.Error != "" {
		reasons = append(reasons, s.GuestServices.Error)
	}
	if s.Broker != nil {
		reasons = append(reasons, s.Broker.MissingListeners...)
	}
	for _, role := range s.Roles {
		switch sync := role.Sync; {
		case sync.Error != "":
			reasons = append(reasons, fmt.Sprintf("%s: %s", role.Role, sync.Error))
		case !sync.Ready && sync.Running:
			reasons = append(reasons, fmt.Sprintf("%s: first sync at %d of %d", role.Role, sync.Done, sync.Total))
		case !sync.Ready:
			reasons = append(reasons, role.Role+": no answer from the server yet")
		}
	}
	return reasons
}

// Problems returns all that an operator should look at.
func (s Status) Problems() []string {
	problems := s.Unready()
	if s.Topology != nil {
		problems = append(problems, s.Topology.FullPools...)
	}
	if s.StateError != "" {
		problems = append(problems, "state cannot be saved: "+s.StateError)
	}
	if s.Topology != nil {
		problems = append(problems, s.Topology.HostProblems...)
	}
	for _, check := range s.Health {
		if !check.OK && !check.OneTenants() {
			problems = append(problems, check.Text)
		}
	}
	for _, role := range s.Roles {
		if failing := CountStates(role)[inspect.Failing]; failing > 0 {
			problems = append(problems, fmt.Sprintf("%s: %d of %d failing", role.Role, failing, len(role.Resources)))
		}
	}
	return problems
}

// CountStates counts a role's resources by state.
func CountStates(role inspect.RoleStatus) map[inspect.State]int {
	counts := map[inspect.State]int{}
	for _, resource := range role.Resources {
		counts[resource.State]++
	}
	return counts
}

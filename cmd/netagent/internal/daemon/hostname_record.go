package daemon

import (
	"encoding/json"
	"errors"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/state"
)

// savedKinds names each role's saved state.
var savedKinds = map[config.Role]string{config.L3: "routers", config.DHCP: "networks"}

// nameRecord is what a role remembers of its host names.
type nameRecord struct {
	// Host is the name under which the role's namespaces were made or taken over.
	Host string `json:"host,omitempty"`
	// Vouched is set from an operator's or the ports' word for Host until the server answers a report, since it may yet
	// call the name new.
	Vouched bool `json:"vouched,omitempty"`
	// Unproven are names that the server may know only because netagent has reported under them.
	Unproven []string `json:"unproven,omitempty"`
}

// nameRecords keeps a role's record twice. The copy in the run directory lasts as long as the namespaces do, whatever
// state_path is and however its disk fares. The one in state_path also outlasts a container.
type nameRecords struct {
	role       config.Role
	run, state *state.Store
}

func (n nameRecords) paths() (run, state string) {
	name := string(n.role) + "-host.json"
	return n.run.Path(name), n.state.Path("netagent", name)
}

func (n nameRecords) load() nameRecord {
	runPath, statePath := n.paths()
	for _, path := range []string{runPath, statePath} {
		var record nameRecord
		if text, err := n.state.ReadFile(path); err == nil && json.Unmarshal(text, &record) == nil {
			return record
		}
	}
	return nameRecord{Host: n.state.SavedHost(savedKinds[n.role])}
}

func (n nameRecords) save(record nameRecord) error {
	runPath, statePath := n.paths()
	text, _ := json.Marshal(record)
	return errors.Join(n.run.WriteFile(runPath, text, 0o600), n.state.WriteFile(statePath, text, 0o600))
}

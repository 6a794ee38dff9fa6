package hostname

import (
	"encoding/json"
	"errors"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/state"
)

// savedKinds names each role's saved state.
var savedKinds = map[config.Role]string{config.L3: "routers", config.DHCP: "networks"}

// record is what a role remembers of its host names.
type record struct {
	// Host is the name under which the role's namespaces were made or taken over.
	Host string `json:"host,omitempty"`
	// Vouched is set from an operator's or the ports' word for Host until the server answers a report, since it may yet
	// call the name new.
	Vouched bool `json:"vouched,omitempty"`
	// Unproven are names that the server may know only because netagent has reported under them.
	Unproven []string `json:"unproven,omitempty"`
}

// Records keeps a role's record twice. The copy in the run directory lasts as long as the namespaces do, whatever
// state_path is and however its disk fares. The one in state_path also outlasts a container.
type Records struct {
	Role       config.Role
	Run, State *state.Store
}

func (r Records) paths() (run, state string) {
	name := string(r.Role) + "-host.json"
	return r.Run.Path(name), r.State.Path("netagent", name)
}

func (r Records) load() record {
	runPath, statePath := r.paths()
	for _, path := range []string{runPath, statePath} {
		var saved record
		if text, err := r.State.ReadFile(path); err == nil && json.Unmarshal(text, &saved) == nil {
			return saved
		}
	}
	return record{Host: r.State.SavedHost(savedKinds[r.Role])}
}

func (r Records) save(current record) error {
	runPath, statePath := r.paths()
	text, _ := json.Marshal(current)
	return errors.Join(r.Run.WriteFile(runPath, text, 0o600), r.State.WriteFile(statePath, text, 0o600))
}

package inspect

import (
	"strings"

	"netagent/pkg/neutron"
)

// Fate is what a takeover would do with a resource.
type Fate string

// The fates.
const (
	// Adopt keeps what is here, with the changes listed.
	Adopt  Fate = "adopt"
	Build  Fate = "build"
	Remove Fate = "remove"
	// Unknown is for a resource that could not be compared, or not in full.
	Unknown Fate = "unknown"
)

// Forecast is what a takeover would do with one router or network.
type Forecast struct {
	Kind string     `json:"kind"`
	ID   neutron.ID `json:"id"`
	Fate Fate       `json:"fate"`
	// Reason is set for Remove and Unknown.
	Reason  string           `json:"reason,omitempty"`
	Changes []ForecastChange `json:"changes"`
}

// ForecastChange is one change, in the words of a Difference.
type ForecastChange struct {
	Namespace string `json:"namespace"`
	Change    string `json:"change"`
}

// NewForecast takes a resource's differences. One that says what cannot be compared makes the fate Unknown.
func NewForecast(kind string, id neutron.ID, fate Fate, reason string, differences ...Difference) Forecast {
	forecast := Forecast{Kind: kind, ID: id, Fate: fate, Reason: reason, Changes: []ForecastChange{}}
	for _, difference := range differences {
		if strings.HasPrefix(difference.Change, "cannot ") {
			forecast.Fate = Unknown
			forecast.Reason = difference.Change
		} else {
			forecast.Changes = append(forecast.Changes, ForecastChange{difference.Namespace, difference.Change})
		}
	}
	return forecast
}

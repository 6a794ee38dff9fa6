package fwaaslog

import (
	"netagent/pkg/guest"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// tap is a place in a firewall that some logs watch.
type tap struct {
	fwaas.Tap
	tag  guest.LogTag
	logs []neutron.FirewallLog
}

func tapsOf(planned *plan.Router, logs []neutron.FirewallLog) (taps []tap) {
	for _, place := range fwaas.Taps(planned) {
		t := tap{Tap: place, tag: guest.LogTag{Event: neutron.LogDrop, Port: place.Port}}
		if place.Accepted {
			t.tag.Event = neutron.LogAccept
		}
		for _, log := range logs {
			if covers(log, place) && (log.Event == t.tag.Event || log.Event == neutron.LogAll) {
				t.logs = append(t.logs, log)
			}
		}
		if len(t.logs) > 0 {
			taps = append(taps, t)
		}
	}
	return taps
}

func covers(log neutron.FirewallLog, place fwaas.Tap) bool {
	switch {
	case log.PortID != "":
		return log.PortID == place.Port
	case log.GroupID != "":
		return log.GroupID == place.Group
	}
	return log.ProjectID == place.ProjectID
}
